"""A pretend device and a scripted team of agents, so that a whole search takes milliseconds.

A source states its own fate: `SPEED = 2.0` is its speedup on the region, and the words WRONG and DRIFTS fail gates 2
and 3. Beside its neighbours, SLOWS gains little and HURTS loses time. Only in the whole model, LAGS gains little,
DRAGS loses time, and RACES gives a wrong answer while it is timed.
`HOLDS 100` prepares 100 bytes of weights, which with BRIEFLY are freed within each call.
"""

import asyncio
import functools
import re
import statistics

import torch
from msgspec import structs
from scripted_server import call, say

from kopt.agents.endpoint.chat import Question
from kopt.agents.endpoint.replies import Completion, to_reply
from kopt.bundle.schema import Argument, Environment, GateResult, Launch, Timing
from kopt.capture.schema import Settings, Target, Trace, TracedCall, TracedGraph
from kopt.errors import Cause
from kopt.gates.trial import Trial
from kopt.graph.fingerprint import fingerprint
from kopt.graph.trace import trace_function
from kopt.options import Options, parse_options
from kopt.pipeline.build import run_stages
from kopt.pipeline.device import jobs
from kopt.pipeline.device.schema import ModelRef
from kopt.pipeline.session.journal import Journal
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.workdir import JOURNAL
from kopt.pipeline.stages.survey import Survey, run_rules
from kopt.profile.roofline import Ceilings
from kopt.profile.schema import Advice, Counters, KernelCounters, Profile
from kopt.progress import Progress
from kopt.spec import SpecRef
from kopt.workers.job import JobFailed

GPU = Environment("cuda", "Pretend GPU", "sm_90", "2.11.0", "3.6.0", {"matmul": "ieee", "conv": "tf32"})
LAUNCH_MS = 10.0
RULE_SPEED = 2.0


def two_passes(x):
    return x.cumsum(0).softmax(1)


def matmul_then_scan(x, weight):
    return (x @ weight).cumsum(0)


def source(speed, *words):
    return f"import torch\n\nSPEED = {speed}\n# {' '.join(words)}\n\n\ndef run(*inputs):\n    return inputs[0] + 0\n"


def speed_of(text):
    found = re.findall(r"^SPEED = ([\d.]+)", text, re.MULTILINE)
    return float(found[-1]) if found else RULE_SPEED


def timing(baseline_ms, ms):
    speedup = baseline_ms / ms
    return Timing((baseline_ms,), (ms,), speedup, speedup * 0.999, speedup * 1.001)


@functools.cache
def _graph(model):
    tensors = [torch.empty(64, 64) for _ in range(model.__code__.co_argcount)]
    return trace_function(model, tensors, weights=len(tensors) - 1)


class Device:
    """Stands in for both the model's process and the pool. Each op is one launch of LAUNCH_MS."""

    size = 1

    def __init__(self, model=two_passes, gpu=True, calls=1):
        self.graph, self.calls = _graph(model), calls
        self.ops = [i for i, node in enumerate(self.graph.nodes) if not node.is_input]
        self.gpu, self.jobs = gpu, []

    def warm(self, count):
        pass

    def rest(self):
        pass

    async def run(self, job, affinity=None):
        self.jobs.append(job)
        assert self.gpu or isinstance(job, jobs.FindGpu | jobs.LintCandidate), f"{type(job).__name__} needs the GPU"
        await asyncio.sleep(0)
        return getattr(self, type(job).__name__, lambda job: None)(job)

    def FindGpu(self, job):
        return self.gpu

    def LintCandidate(self, job):
        return "NameError: MISSPELT" if "MISSPELT" in job.source else ""

    def TraceModel(self, job):
        graphs = (TracedGraph(fingerprint(self.graph), self.graph, 1),)
        calls = tuple(TracedCall((Argument("0", value=str(i)),), graphs) for i in range(self.calls))
        return Trace("pretend", Target(GPU, 0), calls, graphs[0].fingerprint, ())

    def ProfileModel(self, job):
        names = {i: self.graph.nodes[i].name for i in self.ops}
        kinds = {i: "vendor" if name == "mm" else "triton" for i, name in names.items()}
        launches = tuple(Launch(name, kinds[i], LAUNCH_MS, (i,), (name,)) for i, name in names.items())
        sources = {name: f"def inductor_{name}(): ..." for name in names.values()}
        return Profile(((launches,),) * self.calls, ((sources,),) * self.calls, Ceilings(1e6, 1e9, 0.001))

    def TryCandidate(self, job):
        static = GateResult("static", "passed")
        if "WRONG" in job.source:
            return Trial((static, GateResult("region", "failed", "On the draw negated, output 0 is off.")))
        ms = LAUNCH_MS * sum(not node.is_input for node in job.region.graph.nodes)
        held = int(found[1]) if (found := re.search(r"HOLDS (\d+)", job.source)) else 0
        measured = structs.replace(timing(ms, ms / speed_of(job.source)), prepared_bytes=held)
        measured = structs.replace(measured, temporary_bytes=held * ("BRIEFLY" in job.source))
        return Trial((static, GateResult("region", "passed")), job.sizes, timing=measured)

    def CountRegion(self, job):
        if not job.use_ncu:
            return Counters("compiler", (), "Nsight Compute is turned off.")
        advice = (Advice("UncoalescedGlobalAccess", "Loads waste sectors.", 40.0, "global"),)
        return Counters("ncu", (KernelCounters("kernel", 100.0, 20.0, 60.0, 50.0, 32, advice=advice),))

    def GateModel(self, job):
        drifts = any("DRIFTS" in text for text in job.staged.sources.values())
        return GateResult("model", "failed", "The logits drift.") if drifts else GateResult("model", "passed")

    def GateSpeed(self, job):
        if any("RACES" in text for text in job.staged.sources.values()):
            return GateResult("speed", "failed", "A timed run gave a wrong answer.")
        return GateResult("speed", "passed", timing=timing(self.model_ms(job.against), self.model_ms(job.staged)))

    def TimeBlock(self, job):
        ms = LAUNCH_MS * sum(not node.is_input for node in job.region.graph.nodes)
        saved = self.saved_ms([(one.source, site.nodes) for one in job.placed for site in one.sites])
        return GateResult("speed", "passed", timing=timing(ms, ms - saved))

    def model_ms(self, bundle):
        placements = bundle.stitch.calls[0].graphs[0].placements if bundle else ()
        placed = [(bundle.sources[one.replacement], one.nodes) for one in placements]
        placed = [(text.replace("LAGS", "SLOWS").replace("DRAGS", "HURTS"), nodes) for text, nodes in placed]
        return LAUNCH_MS * len(self.ops) - self.saved_ms(placed)

    def saved_ms(self, placed):
        shares = (0.9 if "SLOWS" in text else 1.2 if "HURTS" in text else 1 / speed_of(text) for text, _ in placed)
        return sum(LAUNCH_MS * len(nodes) * (1 - share) for (_, nodes), share in zip(placed, shares, strict=True))


class Troubled(Device):
    """The first `times` jobs of one kind lose their worker."""

    def __init__(self, kind, times, model=two_passes, cause=Cause.KILLED):
        super().__init__(model)
        self.kind, self.times, self.cause = kind, times, cause

    async def run(self, job, affinity=None):
        if isinstance(job, self.kind) and self.times:
            self.times -= 1
            raise JobFailed(f"The job failed ({self.times})", self.cause)
        return await super().run(job, affinity)


def build(folder, device=None, **options):
    """The bundle that a build makes on the pretend device, with `folder` as its work folder."""
    return in_session(run_stages, folder, device, **{"llm_model": "scripted"} | options)


def in_session(work, folder, device=None, **options):
    device = device or Device()
    defaults = {"memory_file": folder / "memory.json", "iterations": 2, "plans": 2}
    options = parse_options(defaults | options)
    model = ModelRef(SpecRef("example:encoder"), Settings({}, 0, None))

    async def main():
        with Journal(folder / JOURNAL) as journal:
            session = Session(options, model, device.run, device, journal, folder, Progress(quiet=True))
            try:
                await session.start()
                return await work(session)
            finally:
                await session.close()

    return asyncio.run(main())


def survey_of(trace, profile, **options):
    return Survey(run_rules(trace, Progress(quiet=True), options.get("rules")), profile, Options(**options))


def speedup(bundle):
    timings = [gate.timing for gate in bundle.evidence[0].gates if gate.gate == "speed" and gate.timing]
    return statistics.median(one.speedup for one in timings) if timings else 1.0


def role(request):
    text = request.messages[0]["content"]
    openings = {"You decide": "analyst", "You plan": "planner", "You keep": "summariser", "You write": "writer"}
    return next((name for opening, name in openings.items() if text.startswith(opening)), "check")


def agents(request):
    """Fuses all regions. A first source is wrong until told so, and then 2x; each plan multiplies the speed."""
    text = request.text
    match role(request):
        case "analyst":
            ids = re.findall(r"^([0-9a-f]{8}):", text, re.MULTILINE)
            return call("decide", {"fuse": [{"regions": ids, "reason": "one pass instead of two"}]})
        case "planner" if "def inductor_" not in text and not request.schema:
            return call("inductor_source", {})
        case "planner":
            plans = [
                {"direction": "wider loads", "plan": "times 1.5"},
                {"direction": "more warps", "plan": "times 0.5"},
            ]
            return call("submit_plans", {"plans": plans})
        case "summariser":
            return call("record", {"lesson": "A lesson from the summariser."})
        case "writer" if planned := re.search(r"times ([\d.]+)", text):
            return call("submit", {"source": source(speed_of(text) * float(planned[1])), "summary": "tuned"})
        case "writer":
            return call("submit", {"source": source(2.0) if "is off" in text else source(9.0, "WRONG"), "summary": "s"})
    return call("ok", {})


class ScriptedLlm:
    """Gives its replies in turn, with no server: text, the arguments of `submit`, or an exception."""

    def __init__(self, *replies):
        self.replies, self.asked = list(replies), []

    async def ask(self, slot, messages, tools, schema):
        self.asked.append(messages)
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        message = (say(reply) if isinstance(reply, str) else call("submit", reply)).message
        return to_reply(Completion(message, False, 1, 1), Question(messages, tuple(tools)))
