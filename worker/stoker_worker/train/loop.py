"""The one training loop: step, save, evaluate, and decide whether to go on."""

import logging
import time

from stoker_api.protocol import Interrupted, Phase
from stoker_api.train import Checkpoint, Evaluation
from stoker_worker.train import memory
from stoker_worker.train.batches import EpochStart
from stoker_worker.train.checkpoint.format import Manifest
from stoker_worker.train.checkpoint.resume import resume
from stoker_worker.train.checkpoint.saving import Leader, Saver
from stoker_worker.train.checkpoint.start_from import begin_run
from stoker_worker.train.data_changes import DataChanges
from stoker_worker.train.evaluation import Judge, evaluate, sample
from stoker_worker.train.output import RunOutput
from stoker_worker.train.setting_changes import SettingChanges
from stoker_worker.train.step import Stepper, StepResult, Votes, total_steps
from stoker_worker.train.task import Task
from stoker_worker.train.trackers.history import History

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


class Loop:
    """Every rank takes the same branches: each depends on the step's number, or on a vote."""

    def __init__(self, task: Task, output: RunOutput | None) -> None:
        self._task, self._context, self._spec = task, task.context, task.context.spec
        self._reporter, self._group = task.context.process.reporter, task.context.group
        self._stepper = Stepper(task)
        settings = SettingChanges(task, self._stepper.total) if output else None
        objection = settings.objection_to if settings else None
        found = resume(self._context, self._stepper.tensors, objection)
        self._start_record = begin_run(task, self._stepper.tensors, found)
        manifest = found or {"step": 0, "evaluations": []}
        self._step = self._saved_step = self._first_step = manifest["step"]
        self._evaluated_step = max((each["step"] for each in manifest["evaluations"]), default=0)
        self._leader = self._lead(output, settings, manifest) if output and settings else None
        self._stepper.budget = min(self._group.meet(self._budget(manifest), "the output"))
        start = self._leader.data.epoch_start if self._leader else EpochStart()
        self._stepper.count_from(*self._group.gather((start, self._stepper.total))[0])
        # The step resumed from, if the history shows that it was evaluated after its save.
        recorded = self._leader is not None and self._step in self._leader.judge.scored()
        self._recorded_step = self._step if self._group.gather(recorded)[0] else None
        self._saver = Saver(self._context, self._stepper.tensors, self._leader)
        self._saved_at, self._logged_at = time.monotonic(), float("-inf")
        self._save_is_owed = self._writer_is_busy = False
        self._picks_best = task.evaluates and bool(
            self._spec.evaluation.metric or task.default_metric
        )

    def run(self) -> None:
        try:
            self._train()
        except Interrupted:  # on every rank at once
            self._save_and_wait()
            raise
        self._save_and_wait()
        if self._leader:
            self._reporter.phase(Phase.SAVE, "Exporting the model")
            self._leader.output.export_model(self._leader.judge, self._step)
            self._leader.prune()
            self._leader.history.flush()
            self._reporter.progress(self._step, self._step)
        # Only now, so that the model is there whatever becomes of its samples.
        if self._task.has_prompts:
            self._group.meet(None, "the model's export")
        made = sample(self._task, self._stepper, self._step)
        if self._leader:
            self._note_the_end(self._leader, made)

    def close(self) -> None:
        self._stepper.close()
        self._saver.close()
        if self._leader:
            self._leader.history.close()

    def _lead(self, output: RunOutput, settings: SettingChanges, manifest: Manifest) -> Leader:
        data = DataChanges(self._task, manifest)
        self._stepper.total = total_steps(self._task, data.end_of)
        settings.go_on_from(manifest, self._stepper.total, output.is_restart, data.is_new)
        output.require_no_loss(self._step, self._stepper.total)
        output.begin_at(self._step)
        data.keep_inventory()
        history = History(self._context.output, self._step, output.ownership.check)
        for stage in data.stages[1:]:
            history.add_data_change(stage.step + 1, stage.counts or {})
        judge = Judge(self._task, history, [stage.step for stage in data.stages])
        data.note_change(has_best=bool(self._task.evaluates and judge.metric))
        judge.restore({each["step"]: each["scores"] for each in manifest["evaluations"]})
        if (scores := history.scores_at(self._step)) is not None:
            judge.add(self._step, scores)
        if self._step:
            log.info("Resumed from the checkpoint of step %d", self._step)
            self._reporter.checkpoint(self._step)
        self._reporter.progress(self._step, max(self._step, self._stepper.total))
        return Leader(output, history, judge, settings.losses, settings, data)

    def _budget(self, manifest: Manifest) -> int:
        same_device = manifest.get("device") == self._context.process.device.type
        saved = manifest["budget"] if same_device else self._stepper.budget
        return min([saved, *memory.recorded_budgets(self._context)])

    def _train(self) -> None:
        self._task.model.train()
        if self._step:
            self._saver.export(self._step)
        while not (self._step and self._conclude_step()):
            if self._step and self._evaluation_is_due():
                sample(self._task, self._stepper, self._step)
            result = self._take_step()
            if result.votes.stop:
                raise Interrupted
            self._save_if_due(result.votes)
        if self._leader and self._first_step == self._step < self._stepper.total:
            why = f"stopped early at step {self._step:,}"
            self._leader.settings.refuse_changes(why, "Raise evaluation.patience")

    def _note_the_end(self, leader: Leader, new_samples: int) -> None:
        note, step, total = self._context.process.note, self._step, self._stepper.total
        if step < total:
            why = f"{self._spec.evaluation.patience} evaluations in a row gave no better score"
            note("end", f"Stopped early, at step {step:,} of {total:,}: {why}.")
        if step == self._first_step:
            leader.settings.note_changes()
        if step == self._first_step and self._context.process.attempt == 1:
            sampled = f", and {new_samples} prompt(s) without a sample got one" * bool(new_samples)
            note("finished", f"The run had finished already, so no step was trained{sampled}.")
        if rise := leader.losses.rise(step):
            note(
                "diverged",
                f"The loss has {rise}, so training has diverged and the last weights are likely "
                "useless. Train to another output.path with a lower training.learningRate.",
            )

    def _votes(self) -> Votes:
        age = time.monotonic() - self._saved_at
        return Votes(
            stop=self._context.process.stop.is_set(),
            checkpoint_is_old=age >= 60 * self._spec.checkpoint.every_minutes,
            writer_is_busy=self._saver.is_busy,
        )

    def _take_step(self) -> StepResult:
        self._reporter.phase(Phase.STEP)
        result = self._stepper.run(self._step + 1, self._votes)
        self._step += 1
        if self._leader:
            self._record(self._leader, result)
        return result

    def _record(self, leader: Leader, result: StepResult) -> None:
        loss, norm, rate, _ = result
        if self._step == self._first_step + 1:
            leader.settings.note_changes()
        leader.history.add_step(self._step, loss, norm, rate)
        leader.losses.add(self._step, loss)
        self._reporter.training(loss=loss, grad_norm=norm, learning_rate=rate)
        self._reporter.progress(self._step, self._stepper.total)
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            figures = f"loss {loss:.4f}, gradient norm {norm:.3g}, learning rate {rate:.3g}"
            log.info("Step %d of %d: %s", self._step, self._stepper.total, figures)

    def _conclude_step(self) -> bool:
        """What follows a step's save, and so what a resumed run starts with. True at the end."""
        last = self._step >= self._stepper.total
        if self._verdict_is_due() and self._is_out_of_patience():
            return True
        if self._evaluation_is_due():
            self._evaluate()
            last |= self._spec.evaluation.verdict_delay_steps == 0 and self._is_out_of_patience()
        return last

    def _is_multiple(self, period: Evaluation | Checkpoint) -> bool:
        if period.every_epochs:
            return self._stepper.order.ends_epochs(self._step, period.every_epochs)
        return period.every_steps is not None and self._step % period.every_steps == 0

    def _evaluation_is_due(self) -> bool:
        if self._step == self._stepper.order.start.step:  # its scores belong to the earlier data
            return False
        due = self._is_multiple(self._spec.evaluation) or self._step >= self._stepper.total
        return self._task.evaluates and (due or self._step == self._recorded_step)

    def _verdict_is_due(self) -> bool:
        verdict_step = self._evaluated_step + self._spec.evaluation.verdict_delay_steps
        comes_early = self._step < verdict_step and self._is_multiple(self._spec.evaluation)
        return self._evaluated_step > 0 and (self._step == verdict_step or comes_early)

    def _is_out_of_patience(self) -> bool:
        patience = self._spec.evaluation.patience
        if not patience:
            return False
        verdict = False
        if self._leader:
            self._reporter.phase(Phase.EVALUATE, f"Scoring step {self._evaluated_step}")
            with self._reporter.stage("evaluate"):
                verdict = self._leader.judge.is_out_of_patience(self._evaluated_step)
        if verdict:
            log.info("Stopping at step %d: no better score in %d evaluations", self._step, patience)
        return self._group.meet(verdict, "the scores")[0]

    def _evaluate(self) -> None:
        """After a save: sampling can take longer than a drain allows, and can run out of memory."""
        if self._picks_best and not self._task.has_prompts:
            self._keep_weights()
        else:
            self._save()
        if self._step != self._recorded_step:
            self._reporter.phase(Phase.EVALUATE, f"Evaluating step {self._step}")
            with self._reporter.stage("evaluate"):
                scores = evaluate(self._task, self._stepper, self._step)
            if self._leader:
                self._leader.judge.add(self._step, scores)
        self._evaluated_step = self._step

    def _keep_weights(self) -> None:
        """They may turn out to be the best."""
        can_wait = self._writer_is_busy and self._saved_step < self._step < self._stepper.total
        if can_wait and not self._context.sharded:
            self._saver.hold_weights(self._step)
            self._save_is_owed = True
        else:
            self._save()

    def _save_if_due(self, votes: Votes) -> None:
        scheduled = self._is_multiple(self._spec.checkpoint)
        self._writer_is_busy = votes.writer_is_busy
        self._save_is_owed |= scheduled or votes.checkpoint_is_old
        # Slow storage puts a save off, and not training, unless this very step is wanted.
        wanted = scheduled and self._task.exports_every_checkpoint
        if wanted or (self._save_is_owed and not votes.writer_is_busy):
            self._save()
        elif scheduled and self._leader:
            log.info("Step %d is not saved yet: storage is busy with an earlier one", self._step)

    def _save(self) -> None:
        if self._saved_step != self._step:
            state = {"budget": self._stepper.budget, "device": self._context.process.device.type}
            self._saver.save(self._step, state | self._start_record)
            self._saved_step, self._saved_at = self._step, time.monotonic()
            self._save_is_owed = False

    def _save_and_wait(self) -> None:
        self._save()
        self._reporter.phase(Phase.SAVE, f"Saving step {self._step}")
        if failure := self._saver.finish():
            raise failure
        self._group.meet(None, "the checkpoint")
