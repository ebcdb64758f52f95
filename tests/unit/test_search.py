"""Both strategies, on agents small enough to reason about. A case named `a3` is of topic `a`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest

from strop.core.search import STRATEGIES, after_gate, after_proof, caution, search
from strop.core.search.evolutionary import Member, pareto_front
from strop.core.search.moves import Made, Memory, Merge, Outcome, Propose, Run, Screened, SpentError, Start, Study
from strop.core.values import chance

either = pytest.mark.parametrize("strategy", STRATEGIES)


def topic(name, count, **traits):
    return [Study(f"{name}{number}", **{"key": name, **traits}) for number in range(count)]


def fixes_topic(move):
    return {move.failures[0][0]}


def memorises(move):
    return set(move.failures)


@dataclass
class Agent:
    """A candidate is a set of fixed topics and cases. With `harm` in it, it fails topic `z`."""

    study: list[Study]
    broken: str = "a"
    patch: Callable = fixes_topic
    low: float = 0.0
    high: float = 1.0
    noise: float = 0.0
    merges: bool = True
    moves: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    fixed: dict = field(default_factory=lambda: {"live": set()})

    def score(self, candidate, case):
        fixed = self.fixed[candidate]
        if chance("noise", str(len(self.moves)), case) < self.noise:
            return float(chance("coin", str(len(self.moves)), case) < 0.5)
        if case[0] == "z":
            return self.low if "harm" in fixed else self.high
        return self.high if case[0] not in self.broken or fixed & {case, case[0]} else self.low

    def answer(self, move):
        match move:
            case Run():
                return [self.score(move.candidate, case) for case in move.cases]
            case Propose():
                patch = self.patch(move)
                return self.made(self.fixed[move.parent] | patch) if isinstance(patch, set) else patch
            case Merge() if self.merges:
                return self.made(self.fixed[move.first] | self.fixed[move.second])
        return None

    def made(self, fixed):
        self.fixed[name := f"c{len(self.fixed)}"] = fixed
        return Made(name)

    def start(self, **terms):
        return replace(Start("live", self.study, Memory(), runs=2000, patches=20, seed="seed"), **terms)

    def search(self, strategy="iterative", spent_after=None, **terms) -> Outcome:
        moves, answer = search(strategy, self.start(**terms)), None
        try:
            while True:
                move = moves.throw(SpentError()) if len(self.moves) == spent_after else moves.send(answer)
                self.moves.append(move)
                self.answers.append(answer := self.answer(move))
        except StopIteration as stop:
            return stop.value

    def of(self, kind):
        return [move for move in self.moves if isinstance(move, kind)]

    @property
    def runs(self):
        return sum(len(move.cases) for move in self.of(Run))


def small(**traits):
    return Agent(topic("a", 5, cause=0, failed=True) + topic("z", 45, failed=False), **traits)


def large(**traits):
    return Agent([case for name in "abcz" for case in topic(name, 60)], **{"broken": "abc", **traits})


@either
def test_five_failures_of_one_cause_get_one_patch_and_few_runs(strategy):
    agent = small(patch=memorises)
    outcome = agent.search(strategy, runs=20_000)
    assert [sorted(move.failures) for move in agent.of(Propose)] == [["a0", "a1", "a2", "a3", "a4"]]
    assert outcome.candidate == "c1"
    assert agent.runs < 200


@either
@pytest.mark.parametrize("failed", [True, None])
def test_a_few_failures_among_many_cases_are_all_shown_without_a_diagnosis(strategy, failed):
    agent = Agent(topic("a", 5, key="k", failed=failed) + topic("z", 200, key="k"), patch=memorises)
    assert agent.search(strategy).candidate == "c1"
    assert [len(move.failures) for move in agent.of(Propose)] == [5]


@either
@pytest.mark.parametrize("patch", [set(), {"a", "harm"}], ids=["idle", "harmful"])
def test_a_patch_that_fixes_nothing_or_does_harm_is_dropped_and_tried_only_twice(strategy, patch):
    agent = small(patch=lambda move: patch)
    assert agent.search(strategy).candidate == "live"
    assert [move.kept for move in agent.of(Screened)] == [False, False]


@either
@pytest.mark.parametrize("make", [small, large])
@pytest.mark.parametrize("answer", [None, Made("live")])
def test_a_proposer_with_nothing_new_is_asked_twice_for_each_cause(strategy, make, answer):
    agent = make(patch=lambda move: answer)
    assert agent.search(strategy).candidate == "live"
    assert len(agent.of(Propose)) == 2 * len(agent.broken)


@either
def test_nothing_is_proposed_for_reported_failures_that_now_pass(strategy):
    agent = small(broken="")
    assert agent.search(strategy).candidate == "live"
    assert not agent.of(Propose)


@either
@pytest.mark.parametrize(("low", "high"), [(0.0, 1.0), (0.4, 0.55)])
def test_fixes_for_several_causes_end_up_in_one_candidate(strategy, low, high):
    agent = large(low=low, high=high)
    assert agent.fixed[agent.search(strategy).candidate] == {"a", "b", "c"}
    assert all(len({case[0] for case in move.failures}) == 1 for move in agent.of(Propose))
    assert [move.candidate for move in agent.of(Screened)] == list(agent.fixed)[1:]


@either
def test_only_diagnosed_causes_are_aimed_at(strategy):
    agent = Agent(topic("a", 4, cause=1) + topic("b", 4, cause=0) + topic("c", 90, failed=True), broken="abc")
    assert agent.fixed[agent.search(strategy).candidate] == {"a", "b"}
    assert {case[0] for move in agent.of(Propose) for case in move.failures} == {"a", "b"}


def test_neighbours_without_keys_are_found_by_their_text():
    refunds = topic("a", 30, key=None, text="where is my refund")
    refunds[:3] = [replace(case, cause=0) for case in refunds[:3]]
    agent = Agent(refunds + topic("z", 2000, key=None, text="where is my card"))
    assert agent.search().candidate == "c1"
    assert {case.id for case in refunds} <= {case for move in agent.of(Run) for case in move.cases}
    assert agent.runs < 200


@either
def test_unscorable_failures_are_shown_but_never_run(strategy):
    agent = Agent(topic("a", 12, failed=True, scorable=False, key="k") + topic("z", 100, key="k"))
    assert agent.fixed[agent.search(strategy).candidate] == {"a"}
    assert not any(case[0] == "a" for move in agent.of(Run) for case in move.cases)


def test_failures_that_stand_for_more_traffic_are_patched_first():
    agent = Agent(topic("a", 100, weight=0.02) + topic("b", 40), broken="ab")
    assert agent.fixed[agent.search(patches=1).candidate] == {"b"}


@either
def test_scorer_errors_count_for_neither_side(strategy):
    agent = large()
    agent.score = lambda candidate, case: None if int(case[1:]) % 2 else Agent.score(agent, candidate, case)
    assert agent.fixed[agent.search(strategy).candidate] == {"a", "b", "c"}


def test_memorising_earns_no_credit():
    agent = large(patch=memorises)
    assert agent.search().candidate == "live"
    assert all(move.reason.startswith("it fixed 0 of") for move in agent.of(Screened)[:3])


@either
def test_no_candidate_is_screened_on_what_its_proposer_or_an_ancestors_saw(strategy):
    earlier, glimpsed = [f"a{number}" for number in range(10)], frozenset(f"b{number}" for number in range(10))
    agent = large(noise=0.2)
    agent.made = lambda fixed: replace(Agent.made(agent, fixed), shown=glimpsed)
    outcome = agent.search(strategy, memory=Memory(shown=earlier[:5], shown_carried=earlier[5:]))
    seen, unscreened = {"live": set(earlier)}, None
    for move, answer in zip(agent.moves, agent.answers, strict=True):
        if isinstance(move, Propose):
            seen[unscreened := answer.candidate] = seen[move.parent] | set(move.failures) | glimpsed
        elif isinstance(move, Merge):
            seen[unscreened := answer.candidate] = seen[move.first] | seen[move.second]
        elif isinstance(move, Screened):
            unscreened = None
        elif move.candidate == unscreened and not set(move.cases) <= seen[unscreened]:  # not a check of the fix
            assert not seen[unscreened] & set(move.cases)
    assert outcome.candidate != "live"
    assert {*outcome.memory.shown, *outcome.memory.shown_carried} == seen[outcome.candidate]


@either
def test_the_score_that_got_a_case_selected_is_not_its_baseline(strategy):
    """Every case fails its first run by bad luck. Reusing those scores would make an idle patch look perfect."""
    agent, met = large(), set()

    def unlucky_once(candidate, case):
        first = case not in met
        met.add(case)
        return 0.0 if first or int(case[1:]) < 20 else 1.0

    agent.score = unlucky_once
    agent.search(strategy, runs=4000)
    figures = [move.reason.split() for move in agent.of(Screened) if "had not seen" in move.reason]
    assert figures
    assert all(words[2] == (words[4] if words[1] == "scored" else "0") for words in figures)


@either
def test_the_same_answers_rebuild_the_same_search(strategy):
    agent = large(noise=0.3)
    outcome = agent.search(strategy)
    again = search(strategy, agent.start())
    assert [again.send(answer) for answer in [None, *agent.answers[:-1]]] == agent.moves
    with pytest.raises(StopIteration) as stop:
        again.send(agent.answers[-1])
    assert stop.value.value == outcome
    assert Memory.model_validate_json(outcome.memory.model_dump_json()) == outcome.memory


@either
def test_a_search_cut_short_returns_only_screened_work(strategy):
    for moves in range(1, 20):
        agent = large()
        outcome = agent.search(strategy, spent_after=moves)
        kept = [move.candidate for move in agent.of(Screened) if move.kept]
        assert outcome.candidate in (kept or ["live"])


@either
@pytest.mark.parametrize("runs", [0, 1, 30, 400, 2000])
def test_the_budget_holds_and_leaves_runs_for_the_gate(strategy, runs):
    agent = large(noise=0.5)
    agent.search(strategy, runs=runs, patches=7)
    assert agent.runs <= max(runs / 2, runs - 300)
    assert len(agent.of(Propose | Merge)) <= 7


@either
def test_twenty_thousand_cases_cost_few_runs_and_little_memory(strategy):
    agent = Agent(topic("a", 10_000) + topic("z", 10_000))
    outcome = agent.search(strategy, runs=20_000, memory=Memory(scores={f"z{n}": (1, 1) for n in range(9000)}))
    assert agent.fixed[outcome.candidate] == {"a"}
    assert agent.runs < 4000
    assert len(outcome.memory.scores) <= 4000


@pytest.mark.parametrize(("trust", "readable", "shown"), [(1, True, 20), (0, True, 1), (1, False, 1)])
def test_a_proposer_is_shown_most_failures_unless_its_patches_have_to_be_sifted(trust, readable, shown):
    agent = Agent(topic("a", 30, readable=readable) + topic("z", 30, readable=readable))
    assert agent.search(patches=1, memory=Memory(helped=[0.0] * 30, trust=trust)).candidate == "c1"
    assert len(agent.of(Propose)[0].failures) == shown


def test_a_prompt_is_first_rewritten_for_all_causes_at_once():
    study = topic("a", 15, cause=0) + topic("b", 15, cause=1) + topic("z", 30)
    agent = Agent(study, broken="ab", patch=lambda move: {case[0] for case in move.failures})
    assert agent.fixed[agent.search(rewrites=True).candidate] == {"a", "b"}
    assert len(agent.of(Propose)) == 1


@pytest.mark.parametrize("seed", "abcde")
@pytest.mark.parametrize(("patch", "kept"), [({"a"}, True), (set(), False), ({"harm"}, False)])
def test_flaky_runs_hide_no_fix_and_pass_for_none(seed, patch, kept):
    agent = Agent(topic("a", 60, readable=False) + topic("z", 60, readable=False), noise=0.3, patch=lambda move: patch)
    assert (agent.search(patches=1, seed=seed).candidate != "live") == kept


def test_a_gate_with_few_cases_leaves_the_search_its_runs():
    def runs(**terms):
        agent = large(noise=0.5, patch=memorises)
        agent.search(runs=200, **terms)
        return agent.runs

    assert runs() <= 100 < runs(unseen=10) <= 180


@pytest.mark.parametrize("merges", [True, False])
def test_evolution_crosses_fixes_over_and_redoes_those_that_conflict(merges):
    agent = Agent(topic("a", 4, cause=0) + topic("b", 4, cause=1) + topic("z", 30), broken="ab", merges=merges)
    assert agent.fixed[agent.search("evolutionary").candidate] == {"a", "b"}
    assert (len(agent.of(Merge)), len(agent.of(Propose))) == (1, 2 if merges else 3)


def test_the_front_keeps_a_member_that_alone_solves_a_case():
    founder = Member("founder", frozenset(), {"x": 0, "y": 0, "z": 0})
    broad = Member("broad", frozenset("b"), {"x": 1, "y": 1, "z": 0})
    narrow = Member("narrow", frozenset("n"), {"x": 0, "y": 0, "z": 1})
    spoilt = Member("spoilt", frozenset("bs"), {"x": 1, "y": 0, "z": 0})
    assert pareto_front([founder, broad, narrow, spoilt]) == [broad, narrow]


def test_unsure_work_is_carried_and_settled_work_is_not():
    memory = after_gate(Memory(shown=["old"], shown_carried=["new"]), "c1", "unsure")
    assert (memory.carried, memory.waited, memory.shown_carried) == ("c1", 1, ["new"])
    assert after_gate(memory, "c2", "better") == Memory(shown=["new", "old"])
    assert after_gate(memory, "c2", "worse") == Memory(shown=["old"])


def test_a_proposer_that_only_memorises_is_soon_shown_few_failures():
    agent = large(patch=memorises)
    outcome = agent.search(patches=4)
    assert [len(move.failures) > 8 for move in agent.of(Propose)] == [True, True, False, False]
    assert outcome.memory.trust <= 0


def test_the_gate_asks_more_while_nothing_is_proven_and_no_patch_helps():
    def after(searches, patch):
        memory = Memory(unproven=searches - 1)
        return (
            Agent([case for name in "abcdef" for case in topic(name, 30)], "abcdef", patch).search(memory=memory).memory
        )

    assert [caution(after(searches, memorises)) for searches in (10, 14, 365)] == [1, 4, 16]
    assert caution(after(365, fixes_topic)) == 4  # six patches helped, which is two more than luck gives
    assert caution(after_proof(after(365, memorises))) == 1


def test_an_unknown_strategy_names_the_known_ones():
    with pytest.raises(ValueError, match="iterative or evolutionary"):
        search("greedy", small().start())
