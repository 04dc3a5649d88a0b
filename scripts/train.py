"""Train a model under Lightning: ``python scripts/train.py fit --config configs/crf.yaml``. This is ``gendisc fit``."""

from gendisc import main

if __name__ == "__main__":
    main()
