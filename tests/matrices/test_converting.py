import numpy as np
import pytest
import scipy.sparse
import torch

import gendisc_torch as gd
from gendisc_torch.matrices import as_tensor

X, Y = np.array([[2, 0, 1], [0, 3, 0], [1, 1, 0], [0, 0, 4]]), np.array([0, 1, 0, 1])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def with_repeats(array):
    """Store every count as that many ones, with the columns backwards."""
    columns = [np.repeat(np.arange(3), row)[::-1] for row in array]
    offsets = np.cumsum([0, *map(len, columns)])
    return scipy.sparse.csr_array((np.ones(offsets[-1]), np.concatenate(columns), offsets), array.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "backwards": lambda x: x[::-1].copy()[::-1],
    "read_only": read_only,
    "big_endian": lambda x: x.astype(">f8"),
    "uint16": lambda x: x.astype(np.uint16),
    "half": lambda x: x.astype(np.float16),
    "csr": scipy.sparse.csr_matrix,
    "csc": lambda x: scipy.sparse.csc_array(x.astype(np.int32)),
    "coo": lambda x: scipy.sparse.coo_array(x.astype(np.uint8)),
    "repeats": with_repeats,
}
MODELS = {
    "multinomial": lambda: gd.MultinomialNB(3, 2),
    "bernoulli": lambda: gd.BernoulliNB(3, 2),
    "poisson": lambda: gd.NaiveBayes(gd.emissions.Poisson(3, 2)),
    "logistic": lambda: gd.LogisticRegression(3, 2),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_arrays_give_what_tensors_do(name, form, device):
    tensors = torch.tensor(X, device=device), torch.tensor(Y, device=device)
    expected, x = MODELS[name]().to(device).fit(*tensors)(tensors[0]), FORMS[form](X)
    model = MODELS[name]().to(device).fit(x, Y, sample_weight=[1, 1, 1, 1])
    torch.testing.assert_close(model(x).float(), expected, atol=1e-3, rtol=1e-3)
    assert model.predict(x).tolist() == Y.tolist()


def test_the_users_matrix_is_left_alone():
    matrix = with_repeats(X)
    assert as_tensor(matrix).to_dense().tolist() == X.tolist()
    assert matrix.nnz == X.sum()


def test_masked_entries_are_missing():
    assert as_tensor(np.ma.masked_equal([1, 9], 9)).isnan().tolist() == [False, True]


def test_text_is_refused():
    with pytest.raises(TypeError, match="expected y as a tensor or an array of numbers"):
        gd.MultinomialNB(3, 2).fit(X, ["ham", "spam", "ham", "spam"])
