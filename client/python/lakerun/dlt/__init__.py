"""A dlt destination that makes one commit for each table and load.

pipeline = dlt.pipeline("shop", destination=lakerun.dlt.destination(), dataset_name="shop")
"""

from lakerun.dlt.factory import lakerun as destination

__all__ = ["destination"]
