"""The agents' conversations in a build's work folder."""

from collections.abc import Iterator

from kopt.agents.trajectories import Trajectory, read_trajectories
from kopt.errors import UsageError
from kopt.pipeline.session.workdir import existing_journal


def trajectories(work_dir: str) -> Iterator[Trajectory]:
    with existing_journal(work_dir) as journal:
        if journal is None:
            raise UsageError(f"{work_dir} holds no journal. Give the --work-dir of a build; by default that is .kopt.")
        return read_trajectories(journal)
