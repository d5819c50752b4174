from treedraft.engine.planning.plan import Load, Plan, Planner


class PinnedPlanner(Planner):
    """Grows every tree to the shape that the user chose, as far as a round's rows allow."""

    def plan(self, load: Load) -> Plan:
        nodes = self.limits.nodes_each(self.limits.padded_requests(load.num_requests))
        shapes = [self.largest.within(nodes, source.max_depth) for source in self.sources]
        if not load.has_predictions:
            shapes[-1] = None
        if not (load.num_speculating and any(shapes)):
            return self.plain(load)
        return self._with_budget(load, tuple(shapes), load.num_requests * min(nodes, self.largest.nodes))

    def possible_plans(self, load: Load) -> list[Plan]:
        return [self.plan(load)]
