"""What one client has learnt, and the local work of each tick. It never touches the protocol."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from mpiunlearn.client.holding import Holding, OnRecord
from mpiunlearn.client.household import Household
from mpiunlearn.client.meter import Meter
from mpiunlearn.client.traces import Traces
from mpiunlearn.common.arrays import Arrays, nest, pack, under, unpack
from mpiunlearn.data.encoding import Encoding
from mpiunlearn.data.survey import Survey
from mpiunlearn.experiment.experiment import Experiment
from mpiunlearn.experiment.origins import limits_of_exactness
from mpiunlearn.learning.processor import describe_processor
from mpiunlearn.learning.samples import Samples
from mpiunlearn.learning.training import Descent, alone
from mpiunlearn.methods.turn import Turn
from mpiunlearn.protocol.members import lowest
from mpiunlearn.protocol.plan import ALL_CLIENTS, Request
from mpiunlearn.protocol.timeline import Step
from mpiunlearn.store.records import Account, LearningFacts
from mpiunlearn.store.stored import encoding_in
from mpiunlearn.traces.survey import SURVEY

# It names no class, which might be that of an erased record.
REPLACED = "{} would have lost a class that is too rare for any sketch, so the stayers trained again on their data"


class Learning:
    def __init__(
        self,
        experiment: Experiment,
        number: int,
        device: torch.device,
        on_record: OnRecord = list,
        household: Household | None = None,
    ) -> None:
        self.experiment, self.id, self.household = experiment, number, household or Household()
        self.holding = Holding(experiment, number, on_record)
        self.trainer = experiment.client(number, device, self.holding)
        self.trainer.commons = self.household.commons
        self.held_out: dict[str, Samples] | None = None
        """Its own test rows, once the evaluator has read them."""
        self.meter = Meter(device)
        self.loss: Tensor | None = None
        self.samples = 0
        """How many it held when it was last a member."""
        self.generation = 0
        self.has_weights = True
        self.learner = experiment.policy.method.new_learner(self.trainer)
        self.traces = Traces(experiment, self.trainer, self.meter)
        self._memory: Arrays = {}
        self._dropped: Arrays = {}
        self._forgetting: dict[tuple[Request, ...], Samples] = {}
        self._round: list[tuple[int, Tensor, Tensor]] | None = None
        """From local steps until mixing: what the traces are then to see of them, if anything."""
        self._replays = self.sits_out = False

    # The state: stored, loaded and reset.

    def state(self, unlearning: bool) -> tuple[Arrays, LearningFacts]:
        """`unlearning` says whether a request is under way, whose scratch arrays are then needed."""
        traces, options = self.traces.state()
        arrays = {"weights": self.household.snapshots.copy_of(self._weights())} | self.trainer.beside_weights()
        arrays |= nest("learner", self.learner.state()) | nest("traces", traces)
        if unlearning:
            arrays |= nest("memory", self._memory) | nest("dropped", self._dropped)
        return arrays, LearningFacts(
            layout=self.trainer.network.layout,
            generation=self.generation,
            has_weights=self.has_weights,
            share=self.trainer.share,
            own_weight=self.trainer.own_weight,
            applied=list(self.holding.applied),
            rows_sha256=self.holding.digest,
            encoding=self.holding.encoding.plain() if self.experiment.description.from_clients else {},
            options=options,
        )

    def load(self, arrays: Arrays, facts: LearningFacts) -> None:
        self.holding.load(facts)
        self.take_up(encoding_in(self.experiment, facts))
        self.trainer.load(arrays)
        self.learner.load(under("learner", arrays))
        self.traces.load(under("traces", arrays), facts.options)
        self._memory, self._dropped = under("memory", arrays), under("dropped", arrays)
        self.generation, self.has_weights = facts.generation, facts.has_weights
        self.trainer.share, self.trainer.own_weight = facts.share, facts.own_weight

    def start_replay(self, arrays: Arrays, facts: LearningFacts) -> None:
        """Take from the end of a request only what its restart leaves standing."""
        self.holding.load(facts)
        self.take_up(encoding_in(self.experiment, facts))
        self.traces.load(under("traces", arrays), facts.options)
        self.traces.drop_history()
        self._replays = True

    def _reset(self) -> None:
        """Keep nothing but the data, and the traces that follow from it alone."""
        self.trainer.restart()
        self.trainer.share = self.trainer.own_weight = 1.0
        self.learner = self.experiment.policy.method.new_learner(self.trainer)
        self.traces.drop_history()
        self._round = None

    def return_empty_handed(self) -> None:
        self._reset()
        self.has_weights = False

    def let_go(self, may_return: bool) -> None:
        """Hold no sample any more, nor anything that was made of them but the model."""
        self.trainer.drop_data(for_good=True)
        self.experiment.keep_data_for(self.id, False)
        self.held_out, self.holding.digest = None, None
        self._memory, self._dropped, self._forgetting, self._round = {}, {}, {}, None
        self.traces.drop_history() if may_return else self.traces.drop_all()

    def take_up(self, encoding: Encoding) -> None:
        """Encode the samples otherwise from now on. If that changes the model's shape, it starts afresh."""
        earlier, old = self.holding.encoding, self.trainer
        if encoding == earlier:
            return
        self.holding.encoding, self.held_out = encoding, None
        if (encoding.shape, encoding.classes) == (earlier.shape, earlier.classes):
            old.drop_data()
        else:
            old.drop_data(for_good=True)
            self.trainer = self.experiment.client(self.id, old.device, self.holding, encoding)
            self.trainer.progress, self.trainer.network.samples_processed = old.progress, old.network.samples_processed
            self.learner = self.experiment.policy.method.new_learner(self.trainer)
        self.traces.on_rescale(self.trainer)

    def _derive(self, surveys: list[Survey]) -> None:
        self.take_up(self.experiment.derive(surveys))

    # The start of a tick.

    def announcement(self, request: Request) -> bytes:
        return pack(self.traces.for_others(self.experiment.classes_of(request, self.holding.encoding)))

    def enter(self, step: Step, tick: int, begun: Sequence[Request]) -> None:
        self.loss, self.sits_out, self._round = None, False, None
        self.experiment.keep_data_for(self.id, step.attempt is not None)
        for request in begun:
            if (
                not request.departs
                and request.client in (self.id, ALL_CLIENTS)
                and request.serial not in self.holding.applied
            ):
                self._drop_samples(request)
        if not step.attempt or not step.phase:
            self._memory, self._dropped, self._forgetting = {}, {}, {}
            return
        if tick == step.attempt.start:
            self._memory = {}
            if step.attempt.job.method:
                self.learner.drop(request.client for request in step.attempt.job.requests if request.departs)
        if step.phase.restart and step.index == 0:
            method = self.experiment.policy.method_of(step.attempt.job)
            if method and method.exact:
                self._reset()
            else:
                self.trainer.restart()
            self.generation, self.has_weights = tick + 1, True

    def _drop_samples(self, request: Request) -> None:
        classes = self.experiment.classes_of(request, self.holding.encoding)
        if request.client == ALL_CLIENTS:
            self._dropped |= nest(request.name, self.traces.for_others(classes))
        # Under privacy, to keep the old release would tell that the client had none of these rows.
        if self.holding.forget(request.serial) or self.traces.private:
            self.trainer.drop_data()
            self.traces.on_forget(classes)
        # A survey tells of held-out rows too.
        self.traces.drop(SURVEY)
        self.held_out = None

    # Its work.

    def train(self, step: Step) -> None:
        if self._trains(step):
            self._seed_torch("train", step.round)
            with self.meter("train"):
                self._train(step.round, 0)

    def steps(self, step: Step) -> Descent[None]:
        """As `train`, but the host computes the gradients, and other clients work between two of them."""
        if not self._trains(step):
            return
        descent, answer = self._descent(step.round, 0), None
        for seed in count(self._torch_seed("train", step.round)):
            self._generator().manual_seed(seed)
            with self.meter("train"):
                try:
                    wanted = descent.send(answer)
                except StopIteration:
                    return
            answer = yield wanted

    def _trains(self, step: Step) -> bool:
        self.sits_out = not self.experiment.takes_part(self.id, step.round)
        return self.has_weights and self.id in step.actors and not self.sits_out

    def unlearn(
        self, step: Step, payloads: Mapping[str, bytes], pool: list[Arrays], total: Arrays, accounts: list[Account]
    ) -> None:
        """`payloads` holds the traces that came with each request, by the request's name."""
        if self.has_weights and self.id in step.actors and step.phase and step.phase.step:
            self._seed_torch(step.phase.name, step.index)
            with self.meter("unlearn"):
                step.phase.step(self._turn(step, payloads, pool, total, accounts))
            # No mixing follows: all adopt this model, or it stays one among the members'.
            if not step.mixes:
                self.end_round(1.0, 1.0 if step.phase.combine == "adopt" else 1 / len(step.members))

    def offer(self, step: Step, payloads: Mapping[str, bytes], accounts: list[Account]) -> Arrays:
        """This client's part in what the phase gathers or sums."""
        assert step.phase and step.phase.offer
        self._seed_torch(f"offer {step.phase.name}", step.index)
        with self.meter("unlearn"):
            return step.phase.offer(self._turn(step, payloads, [], {}, accounts)) if self.has_weights else {}

    def classes_to_keep(self) -> np.ndarray:
        """Those of its samples. A replay follows what the run decided, and needs no data for that."""
        return np.zeros(0, np.int64) if self._replays else np.unique(self.trainer.data.labels)

    def _seed_torch(self, purpose: str, step: int) -> None:
        """Layers such as dropout draw from PyTorch's own generator."""
        self._generator().manual_seed(self._torch_seed(purpose, step))

    def _torch_seed(self, purpose: str, step: int) -> int:
        return int(self.trainer.rng(f"torch {purpose}", step).integers(2**62))

    def _generator(self) -> torch.Generator:
        device = self.trainer.device
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    def _train(self, round: int, draw: int) -> None:
        alone(self._descent(round, draw))

    def _descent(self, round: int, draw: int) -> Descent[None]:
        if not self.experiment.takes_part(self.id, round):
            self.sits_out = True
            return
        yield from self._watched_descent(round, self.trainer.rng(f"train {draw}", round))
        self.learner.after_training(round)

    def _watched_descent(self, round: int, rng: np.random.Generator) -> Descent[None]:
        """A round's local steps on the client's own samples, which its traces get to see."""
        trainer, traces = self.trainer, self.traces
        start = trainer.network.parameters.clone() if traces.watch_rounds else None
        if len(trainer.data):
            observe = partial(traces.on_step, round) if traces.watch_steps else None
            self.loss = yield from trainer.descent(trainer.data, round, rng, observe)
        seen = [] if start is None else [(round, start, trainer.network.parameters.clone())]
        self._round = [*(self._round or ()), *seen]

    def end_round(self, own_weight: float, share: float) -> None:
        """Only the mixing tells what its local steps counted for."""
        if self._round is not None:
            self.trainer.own_weight, self.trainer.share = own_weight, share
            for seen in self._round:
                self.traces.on_round(*seen)
            self._round = None

    def _turn(
        self, step: Step, payloads: Mapping[str, bytes], pool: list[Arrays], total: Arrays, accounts: list[Account]
    ) -> Turn:
        assert step.attempt and step.phase
        trainer, job, requests = self.trainer, step.attempt.job, list(step.attempt.job.requests)
        rng = trainer.rng(f"{step.phase.name} after {step.attempt.round}", step.index)

        def taint(what: str) -> None:
            for account in accounts if job.proof else ():
                account.not_exact = sorted({*account.not_exact, f"the method read {what}"})

        def leaver_traces(name: str) -> list[Arrays]:
            sent = (unpack(payloads.get(r.name, b"")) or under(r.name, self._dropped) for r in requests)
            if found := [trace for arrays in sent if (trace := under(name, arrays))]:
                taint("the leaver's traces")
            return found

        def forget_data() -> Samples:
            if job.requests not in self._forgetting:
                encoding = self.holding.encoding
                arrays = self.experiment.forget_set(requests, encoding, None if job.oracle else [self.id])
                owners = [leaver for leaver in leavers if job.oracle or leaver == self.id]
                self._forgetting[job.requests] = trainer.samples(self.experiment.planted(arrays, owners, encoding))
            if len(samples := self._forgetting[job.requests]):
                taint("the samples that were to be forgotten")
            return samples

        def train(data: Samples | None = None) -> None:
            data = trainer.data if data is None else data
            # A trace must hold nothing of what is to be forgotten, nor of what is another client's.
            if data is trainer.data and self.id in step.stayers:
                alone(self._watched_descent(step.round, rng))
            elif len(data):
                self.loss = trainer.local_steps(data, step.round, rng)

        leavers = [request.client for request in requests if request.departs]
        return Turn(
            trainer, step.index, rng, self._memory, leavers, pool, total,
            self.traces.get, leaver_traces, forget_data, train, self._train, self._derive,
        )  # fmt: skip

    def sign(self, step: Step, accounts: list[Account]) -> None:
        """Note for the receipt what this client holds at the end of a request."""
        assert step.attempt
        job = step.attempt.job
        notes = [REPLACED.format(job.replaces)] if job.replaces and self.id == lowest(step.stayers) else []
        if self.traces.withheld and self.id in step.stayers:
            notes.append(
                f"{self.experiment.name_of(self.id)} has used up its privacy budget, so all its rows were left out"
            )
        model, processor = self.weights_digest(), describe_processor(self.trainer.device)
        for account in accounts:
            account.model_sha256, account.computed_on, account.finished = model, processor, time.time()
            account.caveats = notes
        if job.proof and self.id == lowest(step.stayers):
            for request, account in zip(job.requests, accounts, strict=True):
                reasons, assumptions = limits_of_exactness(self.experiment, [request])
                account.not_exact = sorted({*account.not_exact, *reasons})
                account.caveats = notes + assumptions

    def weights_digest(self) -> str:
        return self.household.snapshots.digest_of(self._weights())

    def _weights(self) -> np.ndarray:
        return self.trainer.network.peek().numpy(force=True)
