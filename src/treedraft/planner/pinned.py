from treedraft.planner.plan import BatchStats, Plan, Planner


class PinnedPlanner(Planner):
    """Grows every tree to the shape that the user chose, as far as a round's rows allow."""

    def plan(self, load: BatchStats) -> Plan:
        size = self.limits.padded_requests(load.num_requests)
        shapes = [self.limits.fit(self.largest, size, source.max_depth) for source in self.sources]
        if not load.has_predictions:
            shapes[-1] = None
        if not (load.num_speculating and any(shapes) and load.num_requests < self.limits.max_rows):
            return self.plain(load)
        return self._with_budget(load, tuple(shapes), load.num_requests * self.largest.nodes)

    def possible_plans(self, load: BatchStats) -> list[Plan]:
        return [self.plan(load)]
