from gendisc_torch.chain import *
from gendisc_torch.models.crf import CRF
