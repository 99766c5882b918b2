"""Real measurements. Every call returns a new DataFrame."""

from importlib.resources import files

import pandas as pd


def _read_dataset(name: str, *, dates: bool = False) -> pd.DataFrame:
    with files("bayesq.datasets").joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file, index_col=0, parse_dates=dates)


def bike_days() -> pd.DataFrame:
    """Hourly bike rentals in Washington DC in 2011, a row a day.

    From H. Fanaee-T and J. Gama (2013), UCI data set 275, doi:10.24432/C5W894 (CC BY 4.0),
    reshaped from the copy in the ISLP package.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``date``. ``working`` is True on working days; the columns ``0, ..., 23``
        count the rentals in each hour, with NaN for an hour that has no record.

    Examples
    --------
    >>> bq.datasets.bike_days().dropna().shape
    (305, 25)
    """
    days = bike_hours().pivot(index=["date", "working"], columns="hour", values="rentals")
    return days.astype(float).reset_index("working").rename_axis(columns=None)


def bike_hours() -> pd.DataFrame:
    """The rentals of `bike_days` with the weather, a row for each recorded hour.

    Returns
    -------
    pandas.DataFrame
        The columns are ``date``, ``hour``, ``working``, ``weather`` (``"clear"``, ``"cloudy"`` or
        ``"wet"``), ``temperature`` in degrees Celsius, relative ``humidity`` in percent, and
        ``rentals``. The source records a humidity of 0 throughout 10 March.

    Examples
    --------
    >>> bq.datasets.bike_hours().shape
    (8645, 7)
    """
    return _read_dataset("bike_hours", dates=True).reset_index().astype({"working": bool})


def nile() -> pd.DataFrame:
    """The yearly flow of the Nile at Aswan, 1871-1970. Its level drops near 1898.

    From G. W. Cobb (1978), Biometrika 65, 243-251, through statsmodels; public domain.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``year``, with the ``volume`` in 10⁸ m³.

    Examples
    --------
    >>> bq.datasets.nile().volume.loc[1871:1873].tolist()
    [1120, 1160, 963]
    """
    return _read_dataset("nile")


def co2() -> pd.DataFrame:
    """Weekly carbon dioxide in the air at Mauna Loa, March 1958 to December 2001.

    From C. D. Keeling and T. P. Whorf (2004), Carbon Dioxide Information Analysis Center,
    through statsmodels; public domain.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``date``, one row for every week. ``co2`` is in parts per million by volume,
        with NaN for a week that has no reading.

    Examples
    --------
    >>> weeks = bq.datasets.co2()
    >>> len(weeks), len(weeks.dropna())
    (2284, 2225)
    """
    return _read_dataset("co2", dates=True)


def el_nino() -> pd.DataFrame:
    """Monthly sea surface temperature of the Niño 1+2 region, 1950-2010, a row a year.

    From NOAA's National Weather Service (ERSST.V3B), through statsmodels; public domain.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``year``; the columns ``1, ..., 12`` are the months, in degrees Celsius.

    Examples
    --------
    >>> int(bq.datasets.el_nino()[12].idxmax())  # the warmest December
    1997
    """
    return _read_dataset("el_nino").rename(columns=int).rename_axis(columns="month")


def coal() -> pd.DataFrame:
    """The number of British coal-mine disasters in each year, 1851-1962.

    Counted from the dates of R. G. Jarrett (1979), as R's ``boot`` package holds them.

    Returns
    -------
    pandas.DataFrame
        Indexed by ``year``, with the count of ``disasters``.

    Examples
    --------
    >>> int(bq.datasets.coal().disasters.sum())
    191
    """
    return _read_dataset("coal")
