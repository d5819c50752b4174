from treedraft.planner.plan import BatchStats, Plan, Planner


class PinnedPlanner(Planner):
    """Grows every tree to the shape that the user chose, as far as a round's rows allow."""

    def plan(self, stats: BatchStats) -> Plan:
        size = self.buckets.padded_requests(stats.num_requests)
        shapes = [
            self.buckets.fit(self.largest, size, each.max_depth)
            if each.follows_predictions <= stats.has_predictions
            else None
            for each in self.drafters
        ]
        if not (stats.num_speculating and any(shapes) and stats.num_requests < self.buckets.max_rows):
            return self.plain(stats)
        return self._with_budget(stats, tuple(shapes), stats.num_requests * self.largest.nodes)

    def possible_plans(self, stats: BatchStats) -> list[Plan]:
        return [self.plan(stats)]
