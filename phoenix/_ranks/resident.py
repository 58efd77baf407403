from phoenix._ranks.rank_task import RankTask as Resident  # noqa: F401
