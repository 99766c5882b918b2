"""How the tests run, and the names that the examples in docstrings take for granted."""

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from threadpoolctl import threadpool_limits

import bayesq as bq

matplotlib.use("Agg")
threadpool_limits(1)


@pytest.fixture(autouse=True, scope="session")
def _example_names(doctest_namespace):
    doctest_namespace.update(bq=bq, np=np, pd=pd, pm=pm)
