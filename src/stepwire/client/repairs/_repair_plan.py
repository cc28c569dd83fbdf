"""Decides where a repair takes each table, from what the shards report, with no I/O."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from stepwire.client.repairs._common_clock import (
    common_clock,
    common_hashes,
    have_same_batches,
    lost_steps,
)
from stepwire.client.rpc._remote_table import mixture
from stepwire.wire._codes import Code
from stepwire.wire._errors import StepwireError, error
from stepwire.wire._messages import Report, Reports, Target


@dataclass
class RepairPlan:
    targets: list[Target] = field(default_factory=list)
    changes: bool = False
    """Some shard has to undo a step, or is behind."""
    fault: StepwireError | None = None
    """Why one of the session's own tables cannot be repaired."""
    clocks: dict[str, int] = field(default_factory=dict)
    """The steps that every shard has, for each of the session's own tables."""
    left_apart: dict[str, list[int]] = field(default_factory=dict)
    """The clocks of the tables whose last step is on only some shards, and cannot be undone."""

    uneven: dict[str, list[int]] = field(default_factory=dict)
    """The clocks of the tables whose shards asynchronous steps have left apart."""


def by_table(replies: Sequence[Reports]) -> dict[str, list[Report]]:
    tables = defaultdict[str, list[Report]](list)
    for reply in replies:
        for report in reply.tables:
            tables[report.name].append(report)
    return tables


def make_plan(
    replies: Sequence[Reports], own: Collection[str], levels: bool, acknowledged: int
) -> RepairPlan:
    """Tables other than the `own` ones are only undone, and are left alone if that goes wrong.

    With `levels`, the own ones are brought to one clock. Each is known to have had so many
    `acknowledged` steps.
    """
    plan, tables = RepairPlan(), by_table(replies)
    for name in dict.fromkeys([*own, *tables]):
        shards = tables.get(name, [])
        fault: StepwireError | None
        if len(shards) != len(replies):
            keep, fault = None, error(Code.STATE_LOST, f"table {name!r} has been dropped")
        elif fault := mixture(name, (shard.lineage for shard in shards)):
            keep = None
        else:
            keep = common_clock(shards)
            fault = _find_fault(shards, keep, acknowledged if name in own else 0)
        plan.targets.append(Target(name, None if fault else keep))
        if fault is not None or keep is None:
            plan.fault = plan.fault or (fault if name in own else None)
            continue
        ahead = [shard for shard in shards if shard.clock > keep]
        plan.changes |= any(shard.undone for shard in ahead)
        if name in own:
            plan.clocks[name] = keep
            if any(shard.clock < keep for shard in shards):
                plan.uneven[name] = [shard.clock for shard in shards]
            if not all(shard.undone for shard in ahead):
                plan.left_apart[name] = [shard.clock for shard in shards]
    # Levelling waits for a repair of its own. If one that did both reached only some shards, the
    # next would take a step that had yet to be undone for one that the others had passed.
    if levels and not plan.changes and plan.fault is None:
        plan.fault = _find_rollback(plan.clocks, tables)
    if levels and not plan.changes and plan.fault is None:
        level = max(plan.clocks.values())
        for target in plan.targets:
            if target.name in own:
                plan.changes |= _level(target, tables[target.name], level)
    return plan


def _find_fault(shards: list[Report], keep: int, acknowledged: int) -> StepwireError | None:
    name, clocks = shards[0].name, [shard.clock for shard in shards]
    stamped_ahead = [shard for shard in shards if shard.clock > keep and shard.hashes.stamp]
    if keep < acknowledged or any(not s.undone or s.clock > keep + 1 for s in stamped_ahead):
        how = f"have committed {clocks} steps, so one has lost a step that was acknowledged"
    elif not have_same_batches(common_hashes(shards)):
        how = f"have had different batches in their first {keep} steps"
    elif max(clocks) > keep + 1:
        return error(
            Code.STEP_MISMATCH,
            f"the shards of table {name!r} have committed {clocks} steps, and a session needs "
            "them within one step of each other; load a checkpoint, or remove it with "
            f"client.drop({name!r})",
        )
    else:
        return None
    return lost_steps(name, how)


def _find_rollback(clocks: dict[str, int], tables: dict[str, list[Report]]) -> StepwireError | None:
    """A loaded table may skip only up to the tables that were loaded with it."""
    ahead = max(clocks, key=clocks.__getitem__)
    level_loads = {tables[name][0].lineage.load for name in clocks if clocks[name] == clocks[ahead]}
    for name, clock in clocks.items():
        if (load := tables[name][0].lineage.load) and load not in level_loads:
            return error(
                Code.STEP_MISMATCH,
                f"table {name!r} was loaded, and is at step {clock}, but {ahead!r} was not loaded "
                f"with it, and is at step {clocks[ahead]}. Going on would skip batches. "
                f"If {name!r} is meant to join the model at that step, save both tables and load "
                f"that checkpoint. To roll back to step {clock}, remove the newer table with "
                f"client.drop({ahead!r}), and create it again",
            )
    return None


def _level(target: Target, shards: list[Report], level: int) -> bool:
    """Has the target bring the table up to `level`. False if it is there already."""
    applied = {shard.clock - shard.skipped for shard in shards}
    is_uneven = len(applied) > 1 and any(shard.uneven for shard in shards)
    if not is_uneven and all(shard.clock >= level for shard in shards):
        return False
    target.applied, target.level = max(applied), level
    return True
