import copy
import pickle

import pytest


@pytest.fixture(params=[copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))], ids=["deepcopy", "pickle"])
def duplicate(request):
    return request.param
