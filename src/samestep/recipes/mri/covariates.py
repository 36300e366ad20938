"""Whether other columns of the table, such as the site, tell the label as well as scans do."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

import samestep
from samestep.data import Collection, TableRows
from samestep.recipes.common.results import intervals
from samestep.recipes.common.results.answers import Answers
from samestep.recipes.mri import labels, metrics
from samestep.recipes.mri.baseline import Linear
from samestep.recipes.mri.settings import Config

_SITE = re.compile(
    r"((study|imaging|scan|mri?|acquisition)[ _-]?)?(site|scanner|hospital|cent(re|er))"
    r"([ _-]?(id|name|code|model|type))?",
    re.IGNORECASE,
)
_FEW_VALUES, _MOST_VALUES = 10, 200
_FOLDS = 5


class Covariates:
    """For each scan of a cohort: its site, and what the covariates alone say of its label.

    A rival called "covariates" has the columns of that setting, or unasked those of sites. If the
    setting leaves those out, they are a second rival, "site".
    """

    def __init__(self, cohort: Collection, splits: Sequence[str | None], config: Config) -> None:
        self._cohort, self._config = cohort, config
        self.columns: dict[str, np.ndarray] = {}
        """By the names under which they join an evaluation's rows."""
        named, sites = columns_of(cohort, config)
        if cohort.rows is None or not named:
            return
        self._rows, self._targets = cohort.rows, labels.encode(cohort, config)
        self._subjects = intervals.number_groups(list(cohort.groups or ()))
        self._is_training = np.equal(np.array(splits, object), "train")
        if site := next(iter(sites or filter(self._is_category, named)), None):
            self.columns["site_name"] = np.array(self._categories(site))
        self._add("covariates", named)
        if not set(sites) <= set(named):
            self._add("site", sites)

    def _add(self, rival: str, names: list[str]) -> None:
        """Data without training scans is answered out of fold."""
        config, has_training = self._config, self._is_training.any()
        features = np.concatenate([self._features(name) for name in names], axis=1)
        fitted = self._is_training | ~has_training
        known, targets = features[fitted], self._targets[fitted]
        answers = Linear.fit(known, targets, config).answer(features, config)
        subjects = np.unique(self._subjects[fitted], return_inverse=True)[1]
        folds = np.random.default_rng(0).permutation(subjects.max() + 1)[subjects] % _FOLDS
        unseen = answers[fitted]
        for held in (folds == fold for fold in np.unique(folds) if np.ptp(folds)):
            model = Linear.fit(known[~held], targets[~held], config)
            unseen[held] = model.answer(known[held], config)
        truth = self._cohort.numbers()[fitted] if config.regression else targets
        tells = _is_surely_better(unseen, _chance(unseen, truth), truth, subjects)
        self.columns[rival] = answers if has_training else unseen
        self.columns[f"{rival}_that_tell"] = np.full(len(answers), " and ".join(names) * tells)

    def _is_category(self, name: str) -> bool:
        cells = list(filter(None, self._rows[name]))
        numbers = [cell for cell in cells if re.match(r"[<>≤≥+\-−.,]?\d", cell)]
        is_text = len(numbers) < len(cells) / 2
        return is_text or len(set(cells)) <= _FEW_VALUES or bool(_SITE.fullmatch(name))

    def _categories(self, name: str) -> list[str]:
        return list(Collection(self._cohort.files, self._rows[name]).labels or ())

    def _features(self, name: str) -> np.ndarray:
        """A column for each category. Or a number, its square, and whether it is missing."""
        if self._is_category(name):
            numbers = np.unique(self._categories(name), return_inverse=True)[1]
            commonest = np.argsort(-np.bincount(numbers), kind="stable")[:_MOST_VALUES]
            return (numbers[:, None] == commonest).astype(float)
        firsts = [next(iter(self._rows.of(index)), -1) for index in range(len(self._rows))]
        values = np.append(self._rows.table.numbers(name), np.nan)[firsts]
        centred = np.nan_to_num(values - np.nanmean(values))
        return np.c_[centred, centred**2, np.isnan(values)]


def columns_of(cohort: Collection, config: Config) -> tuple[list[str], list[str]]:
    """The covariates' columns, and those of sites, as the table spells them."""
    rows, asked = cohort.rows, config.covariates
    if rows is None and asked:
        raise samestep.InputError(
            f"covariates= names columns, but {config.data} has no table. Give a table with a row "
            "for each scan, or covariates=null."
        )
    if rows is None or asked == ():
        return [], []
    sites = [name for name in rows.others if _SITE.fullmatch(name) and len(set(rows[name])) > 1]
    return [_column(rows, name) for name in asked] if asked else sites, sites


def _column(rows: TableRows, name: str) -> str:
    rows[name]  # Refuses a name that the table lacks, and lists its columns.
    if (spelled := rows.table.find(name)) == rows.table.find(rows.used.get("label", "")):
        raise samestep.InputError(f"covariates= names {name!r}, which is the label. Leave it out.")
    return spelled or name


def cautions(answers: Answers) -> Iterator[str]:
    """For each rival that tells the label beyond chance, unless the network is clearly better.

    That is: it halves the rival's error, or lowers it by more than the subjects' sampling could.
    """
    network, truth = answers["answer"], answers["truth"]
    subjects = intervals.number_groups(answers["subject"].astype(str))
    for rival in ("covariates", "site"):
        if not (names := max(answers.get(f"{rival}_that_tell", ()), default="")):
            continue
        own, theirs = (metrics.error(each, truth) for each in (network, answers[rival]))
        is_better = own < theirs / 2 or _is_surely_better(network, answers[rival], truth, subjects)
        if theirs < metrics.error(_chance(network, truth), truth) and not is_better:
            score = "mae" if network.ndim == 1 else "auc"
            own, theirs = (own, theirs) if score == "mae" else (1 - own, 1 - theirs)
            yield (
                f"Without any scan, {names} alone can do about as well as the network or better: "
                f"{score} {theirs:.2f}, against its {own:.2f}. So the network may have learnt "
                f"{names}, not the label, and its attention maps may show the same. Judge it by "
                "the scores within each site, and cross-validate with folds= the column of sites."
            )


def _chance(like: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.full(like.shape, truth.mean())


def _is_surely_better(
    answers: np.ndarray, others: np.ndarray, truth: np.ndarray, subjects: np.ndarray
) -> bool:
    def lead(kept: np.ndarray) -> float:
        return metrics.error(others[kept], truth[kept]) - metrics.error(answers[kept], truth[kept])

    value, error, reach = intervals.jackknife(lead, subjects)
    return bool(value > reach * error)
