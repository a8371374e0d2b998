"""Follows every item of a queue from its put to its removal. Times are `time.monotonic`'s."""

from collections import defaultdict

from promises import FIELDS, KEPT, ONCE, require


class QueueAudit:
    def __init__(self, what, counts):
        self.crash_times = []
        self._what, self._counts = what, counts
        self._accepted = {}
        self._consumed = defaultdict(set)
        self._last_lent = {}
        self._removed = {}

    def accepted(self, key, item_id, started=0, ended=0):
        """With the times of its put, an item may come once more for each crash between them."""
        self._counts[f"{self._what} accepted"] += key not in self._accepted
        first_id = self._accepted.setdefault(key, (item_id, started, ended))[0]
        require(first_id == item_id, ONCE, f"the put of {key} added {first_id} and {item_id}")

    def lent(self, item_ids, asked_at):
        for item_id in item_ids:
            self._counts[f"{self._what} lent again"] += item_id in self._last_lent
            self._last_lent[item_id] = max(asked_at, self._last_lent.get(item_id, 0))

    def consumed(self, items):
        for key, item_id in items:
            self._consumed[key].add(item_id)

    def removed(self, item_ids, confirmed_at):
        self._counts[f"{self._what} removed"] += len(item_ids)
        for item_id in item_ids:
            self._removed.setdefault(item_id, confirmed_at)

    def check(self):
        """For when the queue is empty."""
        lost = [key for key, put in self._accepted.items() if put[0] not in self._consumed[key]]
        require(not lost, KEPT, f"{len(lost)} accepted items were never consumed: {lost[:5]}")
        for key, (_, started, ended) in self._accepted.items():
            # An item may be lent before it is on the disk. After a crash its put adds it anew.
            copies = 1 + sum(started < crash < ended for crash in self.crash_times)
            ids = sorted(self._consumed[key])
            require(len(ids) <= copies, ONCE, f"the put of {key} added items {ids}")
        back = [each for each, at in self._removed.items() if self._last_lent[each] > at]
        require(not back, ONCE, f"items {back[:5]} came again after a confirmed acknowledgement")


class GroupAudit(QueueAudit):
    """Also follows the attempts to score each group, of which exactly one may take effect."""

    def __init__(self, what, counts):
        super().__init__(what, counts)
        self._acknowledged = set()
        self._attempts = {}

    def scoring(self, groups, attempt):
        """The attempt is about to acknowledge these groups whole, and no others."""
        self._acknowledged.update((group, attempt) for group in groups)

    def scored(self, groups, attempt):
        self._counts["groups scored"] += len(groups)
        self.seen((group, attempt) for group in groups)

    def seen(self, scores):
        for group, attempt in scores:
            is_due = (group, attempt) in self._acknowledged
            require(is_due, FIELDS, f"{group} has the scores of {attempt}, which gave it back")
            first = self._attempts.setdefault(group, attempt)
            require(first == attempt, FIELDS, f"{group} was scored by {first}, and by {attempt}")
