"""Were the rollouts drawn from the policy that trains on them? The ranks find the causes, and this sums them up.

Only a policy gradient needs the two to agree, so a training that imitates its samples gets no finding.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from accuracy_kit.checks.base import Check, Finding
from accuracy_kit.checks.token_weights import TokenWeights
from accuracy_kit.errors import listed
from accuracy_kit.records.schema import Metadata
from accuracy_kit.records.steps import Merged, Step

PARTS = ("weights", "tokens", "sampling", "routing", "dropout", "rounding", "unexplained")
_MOST_STEPS, _MOST_WORST = 512, 10
_VERDICTS = ("not judged", "dropout", "identical", "rounding", "beyond rounding")
_BEYOND = "The gap at step {step} is {gap:.2g} on average, and rounding explains {rounding:.2g}"
_RENORMALISE = (
    ", and the trainer does not, which moves a log-probability by {size:.2g} on average. Renormalise over the same "
    "tokens in the trainer, or sample from all"
)
_OF_WEIGHTS = {
    "never synced": "the engine is never synced: it sampled for steps {step} to {last} with "
    "the weights of step {since} ({names}). Send it the policy's weights after each update",
    "behind": "the engine is {lag} behind, and rollout_lag allows {allowed}: it sampled for step {step} with the "
    "weights of step {since} ({names}). Sync it between the update and the sampling or, if the lag is by design, set "
    "rollout_lag",
    "left out": "the sync leaves out {names}: when the engine sampled for step {step}, it had that from step {since}, "
    "and its other weights were newer",
    "unmerged": "the LoRA is not merged: when the engine sampled for step {step}, it had the bare base weights for "
    "{names}, and no adapter. Merge the adapter and sync after each update, or send it too",
    "stated": "the engine is {lag} behind, and rollout_lag allows {allowed}: it says that it sampled for step {step} "
    "with the weights of step {since}",
    "misplaced": "the engine has the policy's weights in other places: {names}. " + _BEYOND,
    "contradicted": "the engine has the policy's weights in other places than their names say: {names}",
    "missing": "the engine lacks {names}, or has values there that the policy had at no recorded step. " + _BEYOND,
    "drift": "the engine agreed with the trainer to rounding at step {since}, and no longer does, so its weights have "
    "probably fallen behind. " + _BEYOND + ". Give accuracy_kit.rollout the engine's `weights` to learn which",
}
_OF_THE_REST = {
    "temperature": "the sampler's log-probabilities are at temperature {sampler:g}, and the trainer's at {trainer:g}. "
    "Divide the logits by the same number on both sides",
    "likelihood": "the sampled tokens are far likelier at a temperature of about {sampler:.2g} than at the trainer's "
    "{trainer:g}. The sampler has another temperature, or truncates, or is greedy",
    "top-k": "the sampler draws with top-k, from the {kept:,} likeliest tokens" + _RENORMALISE,
    "top-p": "the sampler draws with top-p or the like, from as little as {kept:g} of the probability" + _RENORMALISE,
    "penalty": "the sampler changes some logits, as by a repetition penalty, a bias or a barred token, and the trainer "
    "does not. That moves a log-probability by {size:.2g} on average",
    "truncated otherwise": "the trainer and the sampler rule out different tokens. Renormalising adds {own:.2g} to the "
    "trainer's log-probabilities on average, and {size:.2g} to the sampler's",
    "processed": "{told}",
    "shifted": "there is a shift by one: {told}",
    "own token": "there is a shift by one: the trainer scores each token with the logits of its own position. "
    "Those of position t predict token t + 1",
    "token after next": "there is a shift by one: the trainer scores each token with the logits from two positions "
    "before it. Those of position t predict token t + 1",
    "early": "the loss mask has a shift by one: in all {rows:,} rows it begins with the prompt's last token",
    "late": "the loss mask has a shift by one: in all {rows:,} rows it leaves out the first sampled token",
    "end token": "the end token {token} was sampled in {rows:,} rows, and the trainer's loss leaves it out",
    "unsampled": "the trainer's loss covers {tokens:,} tokens that were never sampled. They follow the end of a "
    "completion and are all {token}, as padding or an appended end token would be",
    "tokenised": "the trainer has other tokens than were sampled in {rows:,} rows, as after a second tokenisation. At "
    "position {position} of sample {sample} it has {trained} for {sampled}. Pass on the ids, and not the text",
    "prompt": "in {rows:,} of {all:,} rows the trainer's prompt has other tokens than the sampler's, such as "
    "{trained} for {sampled}, as after a second tokenisation. " + _BEYOND,
    "longer prompt": "in {rows:,} of {all:,} rows the {side} reads more tokens before the completion, {tokens:,} in "
    "one of them. " + _BEYOND,
    "padded prompt": "in {rows:,} of {all:,} rows the {side} reads the token {token} before the prompt, and the other "
    "side does not, as with unmasked padding or a doubled start token. " + _BEYOND,
    "positions": "the positions differ in {rows:,} of {all:,} rows: a token that the sampler has at {sampler} is at "
    "{trainer} for the trainer. Under left padding, give both sides position_ids that skip the padding. " + _BEYOND,
    "left padding": "only the {rows:,} of {all:,} rows with left padding disagree, so one side counts its positions "
    "from the padding, or reads it. " + _BEYOND,
    "routing": "the expert routing differs: {share:.0%} of the tokens go to other experts in the trainer than in the "
    "sampler. " + _BEYOND,
    "unexplained": "the sampler's logits differ from the trainer's, and neither the weights nor the inputs that were "
    "seen explain it. " + _BEYOND + ". `accuracy-kit parity` on taps of the two names the layer",
}

_NO_SCORES = (
    "the trainer's log-probabilities could not be read, as when its logits are computed outside any module, so only "
    'the engine\'s weights were judged. Call the head as a module, or accept that with allow_unseen = ["rollout"]'
)


class Rollouts(Check):
    codes = ("rollout-weights-stale", "rollout-differs")
    watcher = "accuracy_kit.rollouts.watcher:Rollouts"
    sentences = {
        **_OF_WEIGHTS,
        **_OF_THE_REST,
        "imitates": "step {step} trains on samples that were drawn with weights of step {since}. That is right if the "
        "engine is a teacher, and a failed sync if the training is meant to be on-policy",
    }

    def __init__(self) -> None:
        self._reinforced = self._trained = 0
        self._lasts: dict[str, int] = {}
        self._causes: dict[str, Finding] = {}
        self._last = self._seen = self._unpaired = self._age = 0
        self._total: dict[str, Any] = _nothing()
        self._steps: list[dict[str, Any]] = []
        self._positions: dict[int, list[float]] = {}
        self._worst: list[dict[str, Any]] = []
        self._verdicts: set[str] = set()
        self._unjudged: dict[str, None] = {}
        self._is_measured = self._has_rows = self._has_scores = self._was_reinforced = False

    def _is_reinforced(self, least: int = 1) -> bool:
        """A single batch of another training may look so by chance, and a policy that has collapsed no longer does."""
        self._was_reinforced |= self._reinforced >= least and 4 * self._reinforced >= self._trained
        return self._was_reinforced

    def add(self, step: Step) -> None:
        self._has_rows |= "rollout" in step.columns
        entries, own = list(step.on("rollouts")), _nothing()
        for rank, entry in entries:
            self._last, self._age = step.number, max(self._age, entry["age"])
            self._reinforced += entry["is_reinforced"]
            self._has_scores |= entry["has_scores"]
            self._trained += entry["is_trained"]
            self._is_measured, self._unpaired = entry["is_measured"], self._unpaired + entry["unpaired"]
            self._verdicts.add(entry["gap"])
            self._unjudged |= dict.fromkeys(_unjudged(entry))
            for total in (own, self._total):
                _add(total, entry)
            for start, count, size, largest in entry["positions"]:
                before = self._positions.get(start, [0, 0.0, 0.0])
                self._positions[start] = [before[0] + count, before[1] + size, max(before[2], largest)]
            self._worst += [{"step": step.number, "rank": rank, **token} for token in entry["worst"]]
            for sign, facts in entry["causes"]:
                self._note(step.number, sign, facts)
        if entries:
            self._worst = sorted(self._worst, key=lambda token: -abs(token["trainer"] - token["sampler"]))[:_MOST_WORST]
            self._steps.append({"step": step.number, "order": self._seen, **_means(own)})
            self._seen += 1
            self._is_reinforced(least=2 * len(entries))
            spacing = 1 << ((self._seen - 1) // _MOST_STEPS).bit_length()
            self._steps = [kept for kept in self._steps if not kept["order"] % spacing]

    def _note(self, step: int, sign: str, facts: dict[str, Any]) -> None:
        code = self.codes[sign not in _OF_WEIGHTS]
        self._lasts[sign] = step
        first = self._causes.setdefault(sign, Finding(code, step, sign, **facts))
        if first.step == step and "names" in facts:  # each rank has its own shards
            first.facts["names"] = list(dict.fromkeys([*first.facts["names"], *facts["names"]]))
        if sign == "behind":
            first.facts["last"], first.facts["newest"] = step, max(first.facts.get("newest", 0), facts["since"])
            first.facts["most"] = max(first.facts.get("most", 0), facts["lag"])

    def findings(self, run: Merged, earlier: Mapping[str, Check]) -> Iterator[Finding]:
        found = list(self._causes.values())
        weights = earlier.get("token-weights")
        if self._seen and not self._has_scores:  # the trainer's logits were not seen, but its loss was
            self._was_reinforced |= isinstance(weights, TokenWeights) and weights.has_advantages
        if not self._is_reinforced():
            stale = (finding for finding in found if finding.sign in ("behind", "left out", "unmerged"))
            yield from (Finding(None, own.step, "imitates", since=own.facts["since"]) for own in islice(stale, 1))
            return
        if self._lasts.get("behind", 0) > self._lasts.get("unmerged", 0):  # a LoRA starts as no change
            found = [finding for finding in found if finding.sign != "unmerged"]
        # A gap that nothing explained at first may have got its name later.
        named = [finding for finding in found if finding.sign != "unexplained"]
        for finding in named or found:
            facts, sign = dict(finding.facts), finding.sign
            if sign == "behind" and facts["newest"] == facts["since"] and facts["most"] > facts["lag"]:
                sign = "never synced" if facts["last"] == self._last else sign
            if "names" in facts:
                facts |= {
                    "tensors": facts["names"][:1000],
                    "names": listed(facts["names"], 1 if sign in ("misplaced", "contradicted") else 3),
                }
            if "lag" in facts:
                facts["lag"] = "one step" if facts["lag"] == 1 else f"{facts['lag']:,} steps"
            yield Finding(finding.code, finding.step, sign, **facts)

    def amended(self, metadata: Metadata) -> Metadata:
        if self._has_rows:  # a comparison sees a large record only in parts
            metadata = replace(metadata, capabilities=metadata.capabilities | {"samples": True})
        if self._is_reinforced() and not self._total["tokens"]:
            metadata = replace(metadata, unseen=[*metadata.unseen, {"kind": "rollout", "reason": _NO_SCORES}])
        return metadata

    def account(self) -> dict[str, Any] | None:
        if not self._is_reinforced():
            return None
        verdict = max(self._verdicts, key=_VERDICTS.index)
        unpaired = [f"{self._unpaired:,} tokens in the loss belong to no known rollout"] * bool(self._unpaired)
        return {
            "tried": f"{self._total['tokens']:,} sampled tokens",
            "unjudged": [*self._unjudged, *unpaired],
            "gap": "not judged" if verdict == "dropout" else verdict,
            **_means(self._total),
            "rounding_is_measured": self._is_measured,
            "age": self._age,
            "steps": [{key: value for key, value in step.items() if key != "order"} for step in self._steps],
            "positions": [
                {"position": start, "tokens": count, "mean": size / count, "largest": largest}
                for start, (count, size, largest) in sorted(self._positions.items())
            ],
            "worst": self._worst,
        }


def _unjudged(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry["gap"] == "dropout":
        yield "dropout is on, and hides any smaller cause of a gap. Switch it off to have the gap judged"
    if entry["is_guessed"] and entry["tokens"] and entry["age"] == 0 and entry["gap"] == "rounding":
        yield "the engine's format is unknown, and was taken to be BF16. Give accuracy_kit.rollout its `dtype`"
    if entry["is_inferred"]:
        yield "the draws were not heard, so the gap leaves out the sampling, and only a far-off temperature would show"
    if entry["lag"] is None:
        yield "the engine's weights were not seen, so only the gap can show that they are stale"
    yield from (f"the engine's {name} could not be held against a LoRA that is sharded" for name in entry["unjudged"])


def _nothing() -> dict[str, Any]:
    return {"tokens": 0, "largest": 0.0, "rounding": 0.0, "lag": None, "causes": Counter[str]()}


def _add(total: dict[str, Any], entry: Mapping[str, Any]) -> None:
    total["tokens"] += entry["tokens"]
    total["rounding"] += entry["rounding"] * entry["tokens"]
    total["largest"] = max(total["largest"], entry["largest"])
    total["lag"] = max((lag for lag in (total["lag"], entry["lag"]) if lag is not None), default=None)
    total["causes"].update(entry["shares"])


def _means(total: Mapping[str, Any]) -> dict[str, Any]:
    count = max(total["tokens"], 1)
    causes = {part: total["causes"][part] / count for part in PARTS}
    return {**total, "mean": sum(causes.values()), "rounding": total["rounding"] / count or None, "causes": causes}
