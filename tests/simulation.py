"""Drive the pure protocol through a simulated network, on a virtual clock.

A client's model is the set of clients whose data has reached it, so forgetting can be checked exactly.
"""

import heapq
import itertools
import json
from collections import Counter

from mpiunlearn.protocol.membership import Membership, Memory
from mpiunlearn.protocol.messages import Frame
from mpiunlearn.protocol.peer import Mode, Peer
from mpiunlearn.protocol.plan import Job, Phase
from mpiunlearn.protocol.timeline import Script
from mpiunlearn.protocol.topology import Topology

TIMEOUT = 40.0
PHASES = {
    "gossip": (Phase("ascent", 2), Phase("recovery", 3)),
    "builder": (Phase("build", 1, actors="builder", combine="adopt", restart=True, gather="sketch"),),
    "restart": (Phase("retrain", 4, restart=True),),
    "leaver": (Phase("ascent", 2, actors="leaver", combine="adopt"),),
}


def planner(style):
    def plan(requests, rounds):
        if style != "leaver":
            return [Job(style, tuple(requests), PHASES[style], staggers=style == "gossip")]
        absent = tuple(request for request in requests if not request.owner_present)
        jobs = [Job(style, (request,), PHASES[style]) for request in requests if request.owner_present]
        return jobs + [Job("builder", absent, PHASES["builder"], fallback=True)] * bool(absent)

    return plan


def packed(model):
    return json.dumps(sorted(model)).encode()


class Client:
    """The round loop of `Node`, as a generator that yields what it waits for."""

    def __init__(self, me, script, topology, on_arrival, track):
        self.me, self.track = me, track
        self.view = Membership(me, script, topology, on_arrival, Memory())
        self.peer = Peer(self.view, TIMEOUT)
        self.model, self.generation = set(), 0
        self.dead = False
        self.loop = self.run()
        self.ready = None

    def run(self):
        peer = self.peer
        while peer.mode in (Mode.ACTIVE, Mode.DORMANT, Mode.SILENT):
            if peer.mode is not Mode.ACTIVE:
                yield lambda: False
            elif peer.is_over:
                peer.say_goodbye(stopped=False)
            else:
                yield from self.tick()

    def tick(self):
        peer, view = self.peer, self.view
        step = peer.begin()
        crashes = (e for e in view.script.events if (e.action, e.client, e.life) == ("crash", self.me, view.life))
        if self.me in step.members and any(event.round <= step.round for event in crashes):
            return peer.fall_silent()
        for request in peer.owed():
            peer.announce(request, b"trace")
        if self.me not in step.members:
            return peer.go_dormant()
        if step.joiner == self.me:
            self.model = set()
        if step.phase and step.phase.restart and step.index == 0:
            self.model, self.generation = set(), view.tick + 1
        complete = (yield from self.unlearn(step)) if step.attempt else True
        if self.me in step.actors and self.track:
            self.model.add(self.me)
        yield "compute"
        if peer.mode is not Mode.ACTIVE:
            return None
        cache = b"trace" if step.kind == "train" and step.round % 3 == 1 else b""
        peer.send_frame(step, Frame(view.tick, self.generation, weights=packed(self.model), cache=cache))
        yield peer.has_frames
        for frame in peer.finish(step, complete).values() if peer.mode is Mode.ACTIVE else ():
            if step.joiner == self.me:
                self.generation = frame.generation
            if frame.generation == self.generation and step.kind != "idle":
                self.model.update(json.loads(frame.weights))

    def unlearn(self, step):
        peer = self.peer
        if not (yield from self.wait(step, lambda: peer.has_announcements(step))):
            return False
        if step.phase.combine != "adopt":
            return True
        if len(step.actors) != 1:
            return False
        [source] = step.actors
        if self.me != source:
            if step.phase.gather:
                peer.send_parcel(step, source, b"sketch")
            arrived = yield from self.wait(step, lambda: source in peer.parcels())
            self.model = set(json.loads(peer.parcels()[source])) if arrived else self.model
            return arrived
        if step.phase.gather:
            if not (yield from self.wait(step, lambda: step.stayers - {self.me} <= peer.parcels().keys())):
                return False
            self.model = set(step.stayers) if self.track else set()
        peer.send_parcel(step, source, packed(self.model))
        return True

    def wait(self, step, ready):
        yield lambda: ready() or self.peer.is_void(step)
        return ready()

    def served(self):
        attempts = (attempt for attempt in self.view.timeline.attempts if self.view.has_served(attempt))
        return {request.key for attempt in attempts for request in attempt.job.requests}


class Network:
    """Links keep their order, as MPI's do, but delay and duplicate. `budgets` kills a client at its nth send."""

    def __init__(self, graph, rounds, events, style, rng, budgets=(), on_arrival=False, duplicates=0.0, track=True):
        script, topology = Script(frozenset(graph), rounds, events, planner(style)), Topology(graph)
        self.clients = [Client(me, script, topology, on_arrival, track) for me in sorted(graph)]
        self.rng, self.budgets, self.duplicates = rng, dict(budgets), duplicates
        self.now, self.sent, self.links = 0.0, Counter(), set()
        self._queue, self._order, self._last_arrival = [], itertools.count(), {}

    def at(self, time, client, action):
        heapq.heappush(self._queue, (time, next(self._order), client, action))

    def run(self, until=lambda: False, limit=50_000):
        for client in self.clients:
            self.at(0, client, "computed")
            self.at(self.rng.random(), client, "poll")
        while self._queue and not until():
            self.now, _, client, action = heapq.heappop(self._queue)
            assert self.now < limit, "the protocol hangs"
            if not client.dead and client.loop:
                self._handle(client, action)
        return self

    def _handle(self, client, action):
        mode = client.peer.mode
        if action == "poll":
            client.peer.poll(self.now)
            self.at(self.now + TIMEOUT / 5, client, "poll")
        elif action == "leave":
            client.peer.ask_to_leave()
        elif action != "computed":
            client.peer.receive(*action, self.now)
        waiting = callable(client.ready)
        proceed = action == "computed" or (waiting and (client.peer.mode is not mode or client.ready()))
        while proceed:
            client.ready = next(client.loop, None)
            if client.ready is None:
                client.loop = None
            elif client.ready == "compute":
                # Now and then a client is slower than the timeout, which must not count as death.
                self.at(
                    self.now + (1.5 * TIMEOUT if self.rng.random() < 0.002 else self.rng.random()), client, "computed"
                )
            proceed = callable(client.ready) and client.ready()
        self._flush(client)

    def _flush(self, client):
        outbox, client.peer.outbox = client.peer.outbox, []
        for receivers, message in outbox:
            for receiver in receivers:
                self.budgets[client.me] = self.budgets.get(client.me, float("inf")) - 1
                if self.budgets[client.me] < 0:
                    client.dead = True
                    return
                self.sent[type(message.body).__name__] += 1
                link = (client.me, receiver)
                self.links.add(link)
                for _ in range(1 + (self.rng.random() < self.duplicates)):
                    delay = self.rng.choice((0.01, 0.01, 1, 4)) * self.rng.random()
                    self._last_arrival[link] = max(self._last_arrival.get(link, 0), self.now + delay)
                    self.at(self._last_arrival[link], self.clients[receiver], (client.me, message))
