"""What `@auto` makes at many budgets. The APs are a real model's, and the times are given, so that it repeats."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from workbench.device.schema.results_folder import ResultsFolder
from workbench.runtimes import RUNTIMES
from workbench.sweeps.machines_and_data import connect, open_data
from workbench.sweeps.settings import Settings
from workbench.sweeps.size_search.ladders import ladders, pixels
from workbench.sweeps.size_search.scout import PLAIN, Costs, Option, Scout
from workbench.sweeps.size_search.search import SLOW_MS, Search
from workbench.sweeps.step1_plan import make_plan

ORT_INT8, OV_INT8 = Option("onnxruntime", "int8"), Option("openvino", "int8")
SIDE = 192


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    settings = Settings(
        models=[f"{shared}/yolo/yolo11n.onnx@auto"], data=str(shared / "yolo"), runtimes=["onnxruntime"]
    )
    with contextlib.closing(connect(settings)) as machines:
        plan, folder = make_plan(settings, machines.hosts, may_search=True), tmp_path_factory.mktemp("search")
        scout = Scout(plan.searches[0], plan, open_data(settings), machines, ResultsFolder(folder))
        with contextlib.closing(scout):
            yield scout


class GivenTimes:
    """A scout on a machine where fp32 takes `ms` at 128 px, and other options take `ratios` of that."""

    def __init__(self, real, budget, ms, ratios, draft_ratios=None, **asked):
        asked |= {"runtimes": ["onnxruntime", "openvino"], "precisions": ["fp32", "int8"], "max_latency_ms": budget}
        self.plan = replace(real.plan, settings=real.plan.settings.model_copy(update=asked | {"ap_tolerance": 0}))
        self.real, self.spec, self.dataset, self.score = real, real.spec, real.dataset, real.score
        self.ms, self.ratios, self.draft_ratios = ms, ratios, draft_ratios or ratios
        self.variants, self.drafts = {}, []

    def make(self, wanted, finalists=False):
        self.real.make([(size, PLAIN) for size, _ in wanted])
        for size, option in wanted:
            plain = self.real.variants[size, PLAIN]
            self.variants[size, option] = replace(plain, runtime=RUNTIMES[option.runtime], precision=option.precision)

    def latency(self, size, option, drafts=False):
        return (
            self.ms
            * (0.2 + 0.8 * pixels(size) / 128**2)
            * (self.draft_ratios if drafts else self.ratios).get(option, 1)
        )

    def costs(self, rows, drafts=False):
        self.drafts += rows if drafts else []
        times = {row: self.latency(*row, drafts) for row in rows}
        return {
            row: Costs(latency_ms=ms, p90_ms=ms, processing_ms=0, peak_memory_mb=1, size_mb=1)
            for row, ms in times.items()
        }

    def full_costs(self, rows, timed):
        return self.costs(rows)

    def search(self):
        (search := Search(self, SIDE, 32)).run()
        ids = {variant.id for variant in search.finalists}
        self.finalists = [row for row, variant in self.variants.items() if variant.id in ids]
        self.stopped = search.finalists[0].search.stopped
        return self

    def best_ap(self, rows):
        fitting = [size for size, option in rows if self.latency(size, option) <= self.plan.settings.max_latency_ms]
        self.real.make([(size, PLAIN) for size in fitting])
        return max(self.score(size, len(self.dataset.photos)).ap for size in fitting)

    def quantised(self):
        return [row for row in self.variants if row[1].calibrated]


@pytest.mark.parametrize(
    ("ms", "ratios", "draft_ratios"),
    [
        pytest.param(4, {ORT_INT8: 0.9, OV_INT8: 0.7}, None, id="a fast model"),
        pytest.param(200, {ORT_INT8: 0.95, OV_INT8: 1.1}, None, id="int8 gains little"),
        pytest.param(400, {ORT_INT8: 0.4, OV_INT8: 0.35}, {ORT_INT8: 0.33, OV_INT8: 0.28}, id="int8 gains much"),
        pytest.param(400, {ORT_INT8: 0.5, OV_INT8: 0.8}, {ORT_INT8: 0.5, OV_INT8: 0.3}, id="a draft misleads"),
    ],
)
def test_at_any_budget_a_finalist_is_within_a_point_of_the_best_size_that_fits(real, ms, ratios, draft_ratios):
    sizes = [size for ladder in ladders(SIDE, 32, real.dataset) for size in ladder if max(size) <= 256]
    every = [(size, option) for size in sizes for option in [PLAIN, *ratios]]
    short = {}
    for budget in ms * min(ratios.values()) * np.geomspace(0.6, 2.6, 12):
        scout = GivenTimes(real, budget, ms, ratios, draft_ratios).search()
        short[round(budget, 1)] = round(scout.best_ap(every) - scout.best_ap(scout.finalists), 1)
        assert len(scout.quantised()) <= 4  # A grid of these sizes has over twenty.
    assert max(short.values()) <= 1, short


def test_a_slow_model_is_not_quantised_where_its_drafts_gain_nothing_and_the_report_says_so(real):
    scout = GivenTimes(real, budget=1000, ms=2 * SLOW_MS, ratios={ORT_INT8: 1.2, OV_INT8: 1.5}).search()
    assert scout.quantised() == []
    assert (
        "no row for onnxruntime in int8 and openvino in int8, which brief timings put at 1.20 to 1.50" in scout.stopped
    )


def test_the_runner_up_is_made_once_a_draft_has_proved_too_hopeful(real):
    scout = GivenTimes(real, 10_000, 400, {ORT_INT8: 0.5, OV_INT8: 0.8}, {ORT_INT8: 0.5, OV_INT8: 0.3}).search()
    assert [option for _, option in scout.quantised()] == [OV_INT8, ORT_INT8]


def test_a_slow_model_is_not_quantised_again_for_a_tenth_of_a_point_unless_min_ap_may_need_it(real):
    beats_its_draft = {"ratios": {ORT_INT8: 0.35, OV_INT8: 0.9}, "draft_ratios": {ORT_INT8: 0.5, OV_INT8: 0.9}}
    scout = GivenTimes(real, budget=310, ms=400, **beats_its_draft).search()
    assert scout.quantised() == [((160, 160), ORT_INT8)]
    assert "192 px may fit too, but scored within 1 AP of 160 px" in scout.stopped
    assert ((192, 192), ORT_INT8) in GivenTimes(
        real, budget=310, ms=400, min_ap=51, **beats_its_draft
    ).search().finalists


def test_a_fast_model_needs_no_drafts(real):
    scout = GivenTimes(real, budget=1000, ms=4, ratios={ORT_INT8: 1.2, OV_INT8: 1.5}).search()
    assert (scout.drafts, {option for _, option in scout.quantised()}) == ([], {ORT_INT8, OV_INT8})
