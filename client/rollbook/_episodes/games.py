"""Finds each game's raw score in a stream's infos, and knows when the stream has only transformed rewards.

A *game* is what the env itself calls an episode. It spans several of a lane's episodes where each life is one.
"""

from dataclasses import dataclass, field

import numpy as np

from rollbook._base.problems import Problems
from rollbook._columns.column import Array, Column
from rollbook._episodes import infos
from rollbook._episodes.block import OPEN, TERMINATED, Block, added
from rollbook._episodes.options import EnvFacts, Options

CLIPPING_WARNING = (
    "ale-py's vector env clips rewards unless it is told not to, so this stream has a transformed reward and no "
    "score. Pass reward_clipping=False to gymnasium.make_vec, and clip above a monitor such as RecordEpisodeStatistics"
)
_MANY_RESTARTS = 3
_MANY_LIVES = 100
_MOST_UNSCORED_SHARE = 0.05  # of completed games. Those that a monitor misses are mostly the longest, or the shortest

# What adds up over a game, as the columns of one array. The last four count lives.
_RAW, _RAW_LENGTH, _TOTAL, _LENGTH, _WITH_RAW, _WITH_RAW_LENGTH, _LACKING_RAW, _LACKING_TOTAL = range(8)
# What the accumulator carries for an open life on behalf of `Games`. `forgotten` is the return and the length that
# resets wiped from the life's monitor, and `frame` is the emulator's count of frames.
GAME_FIELDS = [("raw", "f8"), ("forgotten", "f8", 2), ("frame", "f8"), ("has_raw", "?"), ("lacks_raw", "?")]


@dataclass
class Scores:
    """An entry for each life of a block. Only the last life of a game has its score."""

    game: Array | None  # the number of the first episode of the life's game
    knows_ends: bool  # if false, a game's end shows only afterwards, so `game` is good for sampling alone
    raw: Array
    has_raw: Array
    raw_length: Array
    has_raw_length: Array


@dataclass
class _Game:
    """A game that may go on after the lives that it has had so far."""

    first_episode: int
    sums: Array = field(default_factory=lambda: np.zeros(8))
    lives: int = 0
    has_lost_life: bool = False  # its latest life ended by itself, and was not cut
    frame: float = 0.0  # the emulator's count of frames at the end of the latest life, or 0


class Games:
    def __init__(self, options: Options, facts: EnvFacts, problems: Problems, in_lanes: bool) -> None:
        """`in_lanes` says that lives follow each other in lanes. Otherwise each life is a game of its own."""
        self.transformed = facts.transformed
        self.gave_up = False  # too many games have had no raw score for the others to stand for the stream
        self._facts = facts
        self._problems = problems
        self._in_lanes = in_lanes
        self._raw_key, self._over_key = options.raw_reward, options.game_over
        self._frame_key: str | None = None  # the info key of a count that rises for as long as a game lasts
        self._monitored = facts.monitored
        # Whether an end at which the monitor reports nothing is only a lost life, so that the game goes on. That cannot
        # be assumed, since a wrapper above the monitor may end episodes for another reason.
        self._monitor_ends_games = facts.monitored and facts.has_lives
        self._has_reports = False
        self._is_usual_monitor = facts.monitored  # Gymnasium's or Stable-Baselines3's, which owes every game a figure
        self._completed = self._unscored = self._restarts = 0  # games
        self._counts_lives = False
        self._changed = facts.changed  # the rewards are known not to be the raw ones
        self._may_be_clipped = facts.may_be_clipped
        self._has_seen_raw = self._has_scored = self._has_large_rewards = False
        self._games: dict[int, _Game] = {}  # by slot

    @property
    def scores_are_raw(self) -> bool:
        """Whether a life's score is its `raw_reward`, so that a life without one has none."""
        has_source = self._has_seen_raw or self._monitored or self._over_key is not None or self._counts_lives
        return has_source and not self.gave_up

    def add(self, block: Block, owner: Array, lives: Array, lengths: Array) -> Scores:
        """Score the lives that end in a block.

        `owner` gives each row's life. `lives` has the accumulator's figures for each life so far, and this brings
        their `GAME_FIELDS` up to date.
        """
        count, ended = len(block.slot), block.outcome != OPEN
        self._recognise(block.info)
        figures = infos.monitor_figures(block.last_infos)
        if figures.found.any():
            self._monitored = self._has_reports = True
            self._is_usual_monitor |= bool(figures.counts_steps.any())
            spans_lives = figures.found & (~figures.counts_steps | (figures.length > lengths))
            self._monitor_ends_games |= bool(spans_lives.any()) or self._frame_key is not None
        has_sign = self._has_reports or self._monitor_ends_games or self._over_key is not None or self._counts_lives
        knows_ends = self._in_lanes and has_sign
        can_tell = knows_ends or (self._in_lanes and self._frame_key is not None)
        if self.gave_up or not (can_tell or self._monitored or self._raw_key):
            self._judge_transformed(block)
            nothing, nobody = np.zeros(count), np.zeros(count, bool)
            return Scores(None, False, nothing, nobody, nothing, nobody)

        self._add_rows(block, owner, lives)
        over = ended & ((block.outcome != TERMINATED) | self._is_over(block.last_infos, figures)) if can_tell else ended
        sums = self._parts(block, lives, figures, lengths, over)
        sums[:, _TOTAL], sums[:, _LENGTH], sums[:, _LACKING_TOTAL] = lives["reward"], lengths, lives["lacks_total"]
        if self._raw_key:
            self._compare(sums[ended])
        game = self._join(block, lives["frame"], over, sums) if can_tell else None
        scored = over & (block.ended_itself | block.at_limit)
        self._compare(sums[scored])
        has_raw = scored & (sums[:, _WITH_RAW] > 0) & (sums[:, _LACKING_RAW] == 0)
        # The rewards' own sum will do if nothing changed them, or if the stream is marked as having no better.
        adds_up = self.scores_are_raw and not self._raw_key and not (self._changed and self._monitored)
        own = scored & ~has_raw & (sums[:, _LACKING_TOTAL] == 0) & adds_up
        own &= (block.outcome != TERMINATED) | (knows_ends or (self._in_lanes and not can_tell and self._monitored))
        self._has_scored = self._has_scored or bool((has_raw | own).any())
        self._weigh_gaps(scored, scored & ~has_raw & ~own, block)
        self._judge_transformed(block)
        return Scores(
            game,
            knows_ends,
            np.where(own, sums[:, _TOTAL], sums[:, _RAW]),
            has_raw | own,
            np.where(own, sums[:, _LENGTH], sums[:, _RAW_LENGTH]),
            has_raw & (sums[:, _WITH_RAW_LENGTH] > 0) | own,
        )

    def _recognise(self, info: Column) -> None:
        """Learn from the keys of the infos which library gives them."""
        keys = set(info.layout.keys)
        if keys >= infos.ENVPOOL_KEYS:
            self._raw_key, self._frame_key = self._raw_key or infos.ENVPOOL_RAW, infos.ENVPOOL_FRAME
            self._over_key = self._over_key or infos.ENVPOOL_OVER
        elif infos.ALE_FRAME in keys:
            self._frame_key = infos.ALE_FRAME
            self._counts_lives = self._facts.splits_games and infos.ALE_LIVES in keys
            self._may_be_clipped |= infos.ALE_LANE in keys and not self._facts.is_wrapped
            self._monitor_ends_games |= self._monitored
        if infos.GYMNAX_OVER in keys:
            self._monitored = self._monitor_ends_games = True

    def _add_rows(self, block: Block, owner: Array, lives: Array) -> None:
        """Add the block's rows to the `GAME_FIELDS` of their lives."""
        if self._raw_key:
            raw, found = infos.scalar_at(block.info, (self._raw_key,))
            lives["raw"] = added(lives["raw"], owner[found], raw[found])
            lives["has_raw"][owner[found]] = True
            lives["lacks_raw"][owner[~found & (block.reward.filled(float) != 0)]] = True
            self._has_seen_raw = self._has_seen_raw or bool(found.any())
        if self._frame_key:
            np.fmax.at(lives["frame"], owner, infos.scalar_at(block.info, (self._frame_key,))[0])
        if block.forgotten is not None:
            lives["forgotten"] += block.forgotten

    def _is_over(self, last_info: Column, figures: infos.Figures) -> Array:
        """For each life that has terminated, whether its game has too."""
        if self._over_key not in (None, infos.MONITOR_KEY):
            flags: Array = infos.scalar_at(last_info, (str(self._over_key),))[0] != 0
            return flags
        if self._counts_lives:
            spent: Array = infos.scalar_at(last_info, (infos.ALE_LIVES,))[0] == 0
            return spent
        if self._monitor_ends_games or self._over_key:
            return figures.found
        # With only the emulator's count to go by, a game's end shows when the next one begins.
        return np.full(last_info.size, self._monitored or bool(self._raw_key))

    def _parts(self, block: Block, lives: Array, figures: infos.Figures, lengths: Array, over: Array) -> Array:
        """What each life adds to its game's raw score and raw length."""
        parts = np.zeros((len(lives), 8))
        if self._raw_key:
            parts[:, _RAW], parts[:, _RAW_LENGTH], parts[:, _LACKING_RAW] = lives["raw"], lengths, lives["lacks_raw"]
            parts[:, _WITH_RAW] = parts[:, _WITH_RAW_LENGTH] = lives["has_raw"]
            return parts
        parts[:, _RAW] = figures.score + lives["forgotten"][:, 0]
        parts[:, _RAW_LENGTH] = figures.length + lives["forgotten"][:, 1]
        # A monitor that counted fewer steps than the life took has lost some rewards too. Gymnasium's vector monitor
        # does so when another lane is reset, and when it mistakes the autoreset mode.
        is_whole = parts[:, _RAW_LENGTH] >= lengths
        was_read = ~block.ended_itself & is_whole & (lives["forgotten"][:, 1] > 0)
        usable = was_read | figures.found & (is_whole | ~figures.counts_steps)
        parts[~usable] = 0
        parts[:, _WITH_RAW], parts[:, _WITH_RAW_LENGTH] = usable, usable & (was_read | figures.has_length)
        parts[:, _LACKING_RAW] = ~usable & (over | figures.found)
        return parts

    def _join(self, block: Block, frames: Array, over: Array, sums: Array) -> Array:
        """Returns each life's game. It also adds the sums of a game's earlier lives to the `sums` of each that ends."""
        numbers, ended = block.lives.episode.copy(), block.outcome != OPEN
        # Where lives are episodes, a reset in the middle of one restarts nothing. Only the emulator's count tells.
        may_go_on = ended & (~over | ~block.ended_itself & (frames > 0))
        if not self._games and not may_go_on.any():
            return numbers
        first_frames = np.zeros(len(numbers))
        if self._frame_key:
            first_rows = np.where(block.fresh, np.cumsum(block.rows) - block.rows, -1)
            first_frames = infos.scalar_at(block.info.take(first_rows), (self._frame_key,))[0]
        for life, slot in enumerate(block.slot.tolist()):  # each slot's lives are in the order of time
            game = self._games.pop(slot, None)
            if game is None or 0 < first_frames[life] <= game.frame:
                self._restarts += game is not None and game.has_lost_life and self._over_key is not None
                game = _Game(int(numbers[life]))
            numbers[life] = game.first_episode
            if ended[life]:
                with np.errstate(all="ignore"):
                    game.sums += sums[life]
                sums[life], game.frame, game.lives = game.sums, frames[life], game.lives + 1
                game.has_lost_life = bool(block.ended_itself[life])
            if may_go_on[life] or (game.lives and not ended[life]):
                self._games[slot] = game
            if game.lives == _MANY_LIVES:
                self._problems.notice(
                    f"{_MANY_LIVES} episodes in a row have ended, and no info has said that their game is over, so "
                    "they have no score. Check that game_over= names the right key, or that the monitor's info arrives"
                )
        if self._restarts >= _MANY_RESTARTS and not self._has_scored:
            self._problems.notice(
                "games are restarted after a lost life, so none is played to its end, and this stream has no score. "
                "If the loop resets each lane that ends, as Tianshou's collector does, pass episodic_life=False"
            )
        return numbers

    def _compare(self, sums: Array) -> None:
        """Learn whether the rewards are the raw ones, from lives or games that have both."""
        both = sums[(sums[:, _WITH_RAW] > 0) & (sums[:, _LACKING_RAW] + sums[:, _LACKING_TOTAL] == 0)]
        # Monitors round, and some add up in float32.
        if np.allclose(both[:, _RAW], both[:, _TOTAL], rtol=1e-4, atol=1e-4, equal_nan=True):
            return
        self._changed = True
        if not self._facts.monitored:  # so a monitor that `wrap` did not know lies beneath the change
            self._has_seen_raw = True

    def _weigh_gaps(self, completed: Array, unscored: Array, block: Block) -> None:
        """Warn of completed games that have no score, and give up on raw scores if there are too many."""
        self._completed += int(np.count_nonzero(completed))
        if not unscored.any():
            return
        if block.reward_vector.count and (self._raw_key or self._changed):
            self.gave_up = True
            self._problems.notice(
                "a raw score cannot be a vector, so this stream has a transformed reward and no score. To keep the "
                "unchanged vector rewards, wrap the env before any wrapper that changes them"
            )
        elif self._raw_key:
            self._problems.notice(
                f"a step's info has no number under {self._raw_key!r}, so its episode has no raw_reward. "
                "Check that raw_reward= names the right key, and that every step with a reward has it"
            )
        elif self._changed and self._is_usual_monitor and self._in_lanes:
            self._unscored += int(np.count_nonzero(unscored))
            if self._unscored > max(1, _MOST_UNSCORED_SHARE * self._completed):
                self.gave_up = True
                self._problems.notice(
                    "episodes end for which the monitor has no whole figure, so this stream has a transformed reward "
                    "and no score. Put the time limit, and whatever else ends episodes, beneath the monitor; give each "
                    "lane a monitor of its own; or name the unchanged reward with raw_reward="
                )

    def _judge_transformed(self, block: Block) -> None:
        """Decide whether the stream has only a transformed reward to show.

        A reward beyond [-1, 1] shows that ale-py does not clip. Once raw figures arrive, changed rewards do no harm.
        """
        if self._may_be_clipped and not self._has_large_rewards and block.reward.count:
            self._has_large_rewards = bool((np.abs(block.reward.data) > 1).any())
        if self._may_be_clipped and self._has_large_rewards and self._facts.may_be_clipped:
            self._changed = False
        is_clipped = self._may_be_clipped and not self._has_large_rewards and not self._raw_key
        is_declared = self._facts.transformed and not self._facts.may_be_clipped
        if self.gave_up:
            self.transformed = True
        elif self._has_scored:
            self.transformed = (is_declared or is_clipped) and not self._has_seen_raw
        elif (block.ended_itself | block.at_limit).any():
            # Until a game has a score, readers have only the lives' totals to show.
            self.transformed = is_clipped or self._changed or bool(self._raw_key and not self._has_seen_raw)
        elif self._has_large_rewards and not self._changed:
            self.transformed = False
        if is_clipped and self.transformed:
            self._problems.notice(CLIPPING_WARNING)
