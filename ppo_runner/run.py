"""A run under way: the runner's counterpart of a script's `train`."""

import copy
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ppo_runner import distributed, machine, planning, settings, teams, video
from ppo_runner.distributed import by_leader, gather, is_leader, together
from ppo_runner.evaluation import NO_SCORES, Scoring, summed_keys
from ppo_runner.extension import Info
from ppo_runner.folder import Folder
from ppo_runner.memory import explaining_failed_allocations
from ppo_runner.report import some_ratios

STOP_SIGNALS = "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2"  # Ctrl-C, and how schedulers end a job


@contextmanager
def training(runner: Any, args: Any, scoring: Scoring) -> Iterator["Run"]:
    """Open a run. However the block ends it is saved, before any signal takes its course."""
    script = runner.script
    script.require(not args.evaluate, "--evaluate trains nothing: call train with it, or drop it")
    run = Run(runner)
    try:
        with script.ONE_RUN, script.on_signals(STOP_SIGNALS, run.on_signal), run.cleanup:
            with explaining_failed_allocations(script):
                run.open(args, scoring)
            try:
                try:
                    yield run
                    run.stop()
                finally:
                    run.folder.save()
                run.finish()
            except KeyboardInterrupt:  # `on_signal` raises it for any signal
                run.signal = run.signal or signal.SIGINT
                run.folder.save()  # in case the signal came during a save
                run.finish()
    finally:
        run.release()
        if run.signal:
            signal.raise_signal(run.signal)
            if signal.getsignal(run.signal) == signal.SIG_DFL:  # only process 1 survives that
                sys.exit(128 + run.signal)


class Run:
    """A `for` loop over it trains, and gets each iteration's scalars.

    `args`, `agent`, `envs`, `log`, `save` and, afterwards, `summary` are for the caller.
    """

    folder: Any = None
    loop: Any = None  # the script's `ppo`

    def __init__(self, runner: Any):
        self.runner = runner
        self.script = runner.script
        self.cleanup = ExitStack()
        self.opened_at = time.perf_counter()
        self.summary: Info = {}
        self.signal = 0  # the signal that asked the run to stop, or 0
        self.is_open = True
        self.is_stopped = False
        self.is_whole = True  # whether the agent is that of a whole iteration, with no error since
        self.has_changed = False
        self.opened_report: Any = None

    def open(self, given: Any, scoring: Scoring) -> None:
        runner, script, cleanup = self.runner, self.script, self.cleanup
        cleanup.callback(machine.return_free_memory)
        given = settings.checked(runner, given)
        distributed.join(script, given, cleanup)
        given, launches = distributed.resumed_if_restarted(runner, given)

        def plan() -> tuple[Info, Info]:
            used, start = planning.prepare(runner, given, scoring)
            return vars(used), start  # its class may be one that pickle cannot send

        values, start = by_leader(script, plan)
        self.args = args = copy.copy(given)
        vars(args).update(values)
        self.folder = Folder(runner, args, start | {"launches": launches}, scoring)
        by_leader(script, partial(self.folder.claim, cleanup))
        self.summary = by_leader(script, self.folder.read_summary)
        if self.folder.step < args.total_timesteps:
            by_leader(script, self.open_report)
        if self.folder.step == 0:
            by_leader(script, self.evaluate_untrained)

        self.agent = runner.restore_agent(start).to(script.pick_device(args))
        networks = self.agent.networks
        fast = cleanup.enter_context(script.Fast(args, networks))
        self.optimizer, self.schedule = script.restore_optimizer(start, networks, args)
        purpose = script.TRAINING, distributed.rank(), self.schedule.step
        seed = cleanup.enter_context(script.seeded(args.seed, *purpose))
        self.environments = cleanup.enter_context(ExitStack())
        together(script, partial(self.open_pools, scoring.make_envs, seed))
        self.envs = [pool.env for pool in self.pools]
        # A prebuilt environment is busy until the end, so nothing can be scored on it before.
        scored_on = [scoring.envs, *scoring.eval_sets.values()]
        self.can_evaluate = not any(env is other for env in self.envs for other in scored_on)
        self.loop = script.ppo(args, networks, self.optimizer, self.schedule, self.pools, fast)

    def evaluate_untrained(self) -> None:
        scores = self.folder.evaluate(short=True, keep_best=False)
        self.folder.latest["untrained"] = scores
        self.report.evaluation(scores)

    def open_pools(self, make_envs: Any, seed: int) -> None:
        args, agent = self.args, self.agent
        count = len(range(distributed.rank(), args.num_envs, distributed.world_size()))
        open_envs = partial(self.runner.open_envs, logged=args.log_info, summed=summed_keys(args))
        build = make_envs or self.runner.builder(args)
        if isinstance(build, teams.MakeGames):
            make_envs = build
            count //= len(build.agents)
        self.pools = []
        for pool in self.script.open_pools(open_envs, args, make_envs, count, seed, agent.task):
            self.pools.append(self.environments.enter_context(closing(pool)))
            pool.final_value = lambda rows: args.gamma * agent.value_of_rows(rows)
            pool.move_to(agent.networks.device)

    def open_report(self) -> None:
        """It is opened only when needed, so that a run with nothing to do leaves no file."""
        if self.opened_report is None:
            report = self.runner.Report(self.args, self.folder.step)
            report.opened = self.opened_at
            self.opened_report = self.cleanup.enter_context(closing(report))

    @property
    def report(self) -> Any:
        self.open_report()
        return self.opened_report

    # ---- For the caller --------------------------------------------------------------------------

    def __iter__(self) -> Iterator[Info]:
        self.require_open()
        while not self.agree_to_stop(self.folder.step >= self.args.total_timesteps):
            yield self.iterate()

    def log(self, tag: str, value: float) -> None:
        """Add a point to a curve of your own, at the present step."""
        self.require_open()
        if is_leader():
            self.report.write({tag: float(value)})

    def save(self, name: str) -> Path:
        """Write the run as it is now to NAME.pt in its folder, and return that path."""
        path = self.folder.path / self.script.file_name(f"{str(name).removesuffix('.pt')}.pt")
        self.folder.write(self.folder.latest | self.snapshot(), path)
        return path

    def require_open(self) -> None:
        self.script.require(self.is_open, "the run has ended: do this inside its `with` block")

    # ---- One iteration ---------------------------------------------------------------------------

    def iterate(self) -> Info:
        """Train for one iteration. Then check it, log it, and save and evaluate if it is time."""
        script = self.script
        script.require(self.is_whole, "an error has ended the training: resume the run to go on")
        script.require(
            all(x.requires_grad for weights in self.optimizer.weights.values() for x in weights),
            "a weight was frozen after the run began: freeze it where the network is built",
        )
        if is_leader():
            self.report.began = time.perf_counter()
        self.is_whole = False
        with explaining_failed_allocations(script):
            numbers, rollout, log = next(self.loop)
        script.check_finite(numbers, rollout, self.schedule.step)
        ratios = some_ratios(rollout.valid, log).to("cpu", non_blocking=True)  # `snapshot` waits
        self.folder.keep(self.snapshot())
        self.is_whole = self.has_changed = True

        everyones = gather([pool.last_episodes() for pool in self.pools])
        by_pool = [x for of_one_rank in everyones for x in of_one_rank]
        return by_leader(script, partial(self.record, numbers, ratios, by_pool))

    def record(self, numbers: Info, ratios: torch.Tensor, by_pool: list[Info]) -> Info:
        args, folder, report = self.args, self.folder, self.report
        report.episodes = by_pool
        report.add_ratios(ratios.numpy())
        numbers = report.iteration(folder.step, numbers, self.pools)
        report.show_progress(numbers)
        folder.save_if_it_is_time()
        if self.script.evaluation_is_due(args, folder.step):
            folder.save()
            if self.can_evaluate and not self.signal:
                numbers |= report.evaluation(folder.evaluate(short=True, keep_best=True))
        return numbers

    def snapshot(self) -> Info:
        return self.script.snapshot(self.agent, self.optimizer, self.schedule)

    # ---- The end ---------------------------------------------------------------------------------

    def on_signal(self, number: int, frame: object) -> None:
        """Stop at once, even if an environment hangs. Under torchrun, stop after the iteration."""
        is_saving = self.signal and self.folder and self.folder.unsaved  # let that save end
        self.signal = number
        if not (is_saving or (self.loop and dist.is_initialized())):
            raise KeyboardInterrupt

    def agree_to_stop(self, wish: bool) -> bool:
        """Under torchrun each rank asks once an iteration, and all stop if one wishes to."""
        self.is_stopped = self.is_stopped or any(gather(wish or self.signal))
        return self.is_stopped

    def stop(self) -> None:
        """End the training, and keep whatever the caller has done to the agent since."""
        self.agree_to_stop(True)
        if not self.is_whole:
            return
        now = self.snapshot()
        before = self.folder.latest["agent"]
        if not all(x.equal(before[name]) for name, x in now["agent"].items()):
            self.folder.keep(now)
            self.has_changed = True

    def finish(self) -> None:
        """Score the policy, and write the summary and any video. After a signal, do not score."""
        if self.was_signalled():
            if is_leader():
                self.summarise_stopped()
            return
        self.environments.close()  # first, since a simulator may allow only one instance
        self.summary = by_leader(self.script, self.summarise)

    def was_signalled(self) -> bool:
        """Under torchrun a signal may have reached only some ranks, and all must do alike."""
        return any(gather(self.signal))

    def summarise(self) -> Info:
        args, folder = self.args, self.folder
        if not self.has_changed and self.summary.get("eval_episodes", -1) >= args.eval_episodes:
            fix = "raise --total-timesteps, or start anew with --init-from"
            print(f"{folder.path} is finished at step {folder.step:,}: {fix}", flush=True)
            return self.summary
        last = folder.evaluate(short=True, keep_best=False)
        self.report.last_evaluation(last, folder.latest["untrained"])
        scores = folder.evaluate(short=False, keep_best=self.can_evaluate)
        self.report.speeds = self.report.speeds or [self.summary.get("steps_per_second", 0)]
        self.summary = self.report.summary(NO_SCORES | scores, folder.latest["args"])
        if scores and self.can_evaluate:
            folder.check_best()
        if args.capture_video:
            recording = video.record(self.runner, folder.latest, args, folder.scoring.envs)
            self.script.write_atomically(folder.path / "video.gif", recording)
        return self.summary

    def summarise_stopped(self) -> None:
        folder = self.folder
        is_scored = self.summary.get("global_step") == folder.step
        if self.has_changed and self.report.speeds and not is_scored:
            self.summary = self.report.summary(NO_SCORES, folder.latest["args"])
        if folder.step:
            print(f"stopped at step {folder.step:,}: go on with --resume {folder.path}", flush=True)

    def release(self) -> None:
        """Let go of the rollout, without waiting for the garbage collector."""
        self.is_open = False
        if self.loop:
            self.loop.close()
