"""Clusters of converters' histories, of customers, or of any frame's rows."""

from visitant.clustering.clusters import Clusters, cluster_customers, pam
from visitant.clustering.converters.clusters import ConverterClusters, cluster_converters
from visitant.clustering.converters.features import history_features
from visitant.clustering.distance.metric_space import gower
from visitant.clustering.hierarchy import Hierarchy, compare_methods, hierarchical
from visitant.clustering.validity.gap import Gap, gap_statistic
from visitant.clustering.validity.quality import silhouette
from visitant.clustering.validity.selection import Choice, choose_k

__all__ = [
    "Choice",
    "Clusters",
    "ConverterClusters",
    "Gap",
    "Hierarchy",
    "choose_k",
    "cluster_converters",
    "cluster_customers",
    "compare_methods",
    "gap_statistic",
    "gower",
    "hierarchical",
    "history_features",
    "pam",
    "silhouette",
]
