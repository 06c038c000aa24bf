//! Chooses the next request of a tenant's line, and its lane. It changes nothing.

mod short_line;
mod survey;

use slotmap::SlotMap;
use survey::{Offer, Offers, Survey};

use crate::{
    ModelId, Policy, Pools, RequestId, ServerId, TenantId, Time, Wait,
    lane::Lane,
    model::Model,
    queue::{Entry, Line, Queue},
    scheduler::{Server, Tracked},
    tenant::Tenant,
};

/// How far into the line a lane looks for a request that suits it.
pub const LOOKAHEAD: usize = 8;
/// A request keeps its place in line while it has this many times the time that it should need.
const DEADLINE_MARGIN: f64 = 2.0;

pub enum Choice {
    Send {
        entry: Entry,
        lane: usize,
        migrated: bool,
        sample: bool,
    },
    /// A move of a plan.
    Planned {
        entry: Entry,
        lane: usize,
    },
    /// The first request is not expected to meet its deadline on any lane.
    Late(Entry),
    Wait {
        why: Wait,
        until: Option<Time>,
    },
}

pub struct Placement<'a> {
    pub now: Time,
    pub policy: Policy,
    pub model_id: ModelId,
    pub model: &'a Model,
    pub queue: &'a Queue,
    pub line: &'a Line,
    /// The size of all that would rather have an open lane than wait: at least the line's.
    pub backlog: f64,
    pub tenant_id: TenantId,
    pub tenant: &'a Tenant,
    /// Its cap sets the tenant's pace, so what helps it is the least GPU time for each request.
    pub is_thrifty: bool,
    /// The class's pools, or fewer for a tenant at its cap.
    pub usable: Pools,
    pub tenants: &'a SlotMap<TenantId, Tenant>,
    pub servers: &'a SlotMap<ServerId, Server>,
    pub requests: &'a SlotMap<RequestId, Tracked>,
}

impl Placement<'_> {
    pub fn choose(&self) -> Choice {
        if let Some(choice) = self.choose_by_plan().or_else(|| self.choose_in_long_line()) {
            return choice;
        }
        let mut first_wait = None;
        for (position, entry) in self.line.entries().take(LOOKAHEAD).enumerate() {
            match self.choose_from(position, entry) {
                // Only what is particular to a request is a reason to look behind it.
                wait @ Choice::Wait { .. } if !self.requests[entry.id].tried.is_empty() => {
                    first_wait.get_or_insert(wait);
                }
                Choice::Wait { why, until } => {
                    first_wait.get_or_insert(Choice::Wait { why, until });
                    break;
                }
                choice => return choice,
            }
        }
        self.choose_late()
            .or(first_wait)
            .unwrap_or(Choice::Wait { why: Wait::Deadline, until: None })
    }

    /// Where the line lasts longer than an open lane takes, that lane may as well have the first
    /// request, and the full lanes need not be looked at.
    fn choose_in_long_line(&self) -> Option<Choice> {
        let entry = self.line.next().filter(|_| self.model.rate > 0.0)?;
        let line_lasts = (self.queue.size().max(self.backlog) - entry.size) / self.model.rate;
        if self.model.open.len() > 1 + self.model.lanes.len() / 8
            || self.policy != Policy::EarliestFinish
        {
            return None;
        }
        let offers = self.survey_of(entry, self.model.open_positions()).preferred;
        let lane = offers.open.filter(|_| offers.sample.is_none())?.lane;
        (self.finish(lane, entry) <= line_lasts && self.meets_deadline(entry, lane))
            .then_some(Choice::Send { entry, lane, migrated: false, sample: false })
    }

    /// The best lane for the line's only request, among those that are full of others' work.
    pub fn choose_overdraft(&self, several: bool) -> Option<usize> {
        let entry = self.line.next().filter(|_| self.policy == Policy::EarliestFinish)?;
        let rows = self.requests[entry.id].request.rows;
        let pools = self.usable & self.queue.class.affinity.preferred;
        let lanes = self.model.lanes.iter().enumerate().filter(|(_, lane)| {
            (several || lane.requests > self.tenant.running)
                && lane.takes(pools, rows)
                && !lane.ejected
                && lane.may_overdraw(self.now, several)
                && !self.yields(lane)
        });
        let offers =
            lanes.map(|(index, lane)| Offer { lane: index, cost: self.finish_on(lane, entry) });
        let best = offers.min_by(|a, b| a.cost.total_cmp(&b.cost))?.lane;
        let is_best = self
            .survey(entry)
            .preferred
            .any
            .is_some_and(|any| self.finish(best, entry) <= any.cost);
        (is_best && self.meets_deadline(entry, best)).then_some(best)
    }

    fn yields(&self, lane: &Lane) -> bool {
        let server = &self.servers[lane.server];
        server.is_left_to_others(
            self.now,
            (self.model_id, self.model),
            lane,
            self.tenant_id,
            self.tenants,
        )
    }

    fn choose_from(&self, position: usize, entry: Entry) -> Choice {
        let survey = self.quick_survey(entry);
        let wait = |why| Choice::Wait { why, until: None };
        let send = |lane, migrated| Choice::Send { entry, lane, migrated, sample: false };
        let (offers, migrated) =
            match (survey.preferred.any, survey.others.any, survey.doubtful.any) {
                (Some(_), ..) => (survey.preferred, false),
                (None, Some(_), _) => (survey.others, true),
                (None, None, Some(_)) => (survey.doubtful, false),
                (None, None, None) => return wait(Wait::NoServer),
            };
        if let Some(lane) = offers.sample {
            return Choice::Send { entry, lane, migrated, sample: true };
        }
        let (Some(open), Some(best)) = (offers.open, offers.any) else {
            return match survey.others.any {
                Some(_) if !migrated => self.migrate(entry, &survey),
                _ if survey.yields && self.tenant.spec.opportunistic => wait(Wait::SpareCapacity),
                _ if survey.yields => wait(Wait::Share),
                _ if self.queue.class.starts_sequence => wait(Wait::SequenceSlot),
                _ => wait(Wait::FullWindows),
            };
        };
        if self.policy != Policy::EarliestFinish || self.queue.class.starts_sequence {
            return send(open.lane, migrated);
        }
        let idle = self.model.lanes[open.lane].has_idle_instance();
        let alone = self.line.len() == 1;
        let has_nothing_to_lose = idle && alone && open.cost <= best.cost;
        if !has_nothing_to_lose && !self.meets_deadline(entry, best.lane) {
            return Choice::Late(entry);
        }
        if open.cost <= best.cost || self.is_thrifty {
            return send(open.lane, migrated);
        }
        match self.first_to_gain(position, open.lane, best.lane, offers.rate) {
            Some(entry) => Choice::Send { entry, lane: open.lane, migrated, sample: false },
            None => wait(Wait::FasterServer),
        }
    }

    /// The first request that would finish sooner on `slow` than by waiting its turn for `fast`.
    fn first_to_gain(&self, position: usize, slow: usize, fast: usize, rate: f64) -> Option<Entry> {
        let (lane, affinity) = (&self.model.lanes[slow], self.queue.class.affinity);
        let gains = |entry: Entry, turn_comes_in: f64| {
            let tracked = || &self.requests[entry.id];
            self.finish(slow, entry) <= self.finish(fast, entry) + turn_comes_in
                && lane.fits(self.model.rows_to_fit(tracked().request.rows, affinity.allowed))
                && !tracked().tried.contains(&lane.server)
                && self.meets_deadline(entry, slow)
        };
        let behind = |size: f64| size / rate.max(f64::MIN_POSITIVE);
        let mut ahead = 0.0;
        let mut near = self.line.entries().skip(position).take(LOOKAHEAD).peekable();
        let first = *near.peek()?;
        let chosen = near.find(|&entry| {
            ahead += entry.size;
            gains(entry, behind(ahead - entry.size))
        });
        chosen.or_else(|| {
            let last = self.line.last()?;
            // Among many lanes some full one always looks better, so the first would be passed for
            // good. It goes once it has waited for as long as it hoped to save.
            let has_waited = || gains(first, self.now.since(first.since));
            gains(last, behind(self.backlog - last.size))
                .then(|| if has_waited() { first } else { last })
        })
    }

    /// Every preferred lane is full, and there are others.
    fn migrate(&self, entry: Entry, survey: &Survey) -> Choice {
        let due = entry.since + self.queue.class.affinity.migrate_after;
        let (Some(away), Some(home)) = (survey.others.open, survey.preferred.any) else {
            return Choice::Wait {
                why: Wait::PreferredPool,
                until: (due > self.now).then_some(due),
            };
        };
        if due > self.now {
            return Choice::Wait { why: Wait::PreferredPool, until: Some(due) };
        }
        let entry = match self.policy == Policy::EarliestFinish && !self.queue.class.starts_sequence
        {
            true => self.first_to_gain(0, away.lane, home.lane, survey.preferred.rate),
            false => Some(entry),
        };
        match entry {
            Some(entry) => Choice::Send { entry, lane: away.lane, migrated: true, sample: false },
            None => Choice::Wait { why: Wait::PreferredPool, until: None },
        }
    }

    /// Late requests get what nobody else can use, since the prediction may be wrong.
    fn choose_late(&self) -> Option<Choice> {
        let entry = self.line.newest_late()?;
        let survey = self.survey(entry);
        let (offer, migrated) = match (survey.preferred, survey.others) {
            (Offers { open: Some(offer), .. }, _) => (offer, false),
            (Offers { any: None, .. }, Offers { any: None, .. }) => (survey.doubtful.open?, false),
            (_, others) => (others.open?, true),
        };
        (self.model.lanes[offer.lane].has_idle_instance()
            || self.finishes_in_time(entry, offer.lane, 1.0))
        .then_some(Choice::Send { entry, lane: offer.lane, migrated, sample: false })
    }

    fn finish(&self, lane: usize, entry: Entry) -> f64 {
        self.finish_on(&self.model.lanes[lane], entry)
    }

    #[inline(always)]
    fn finish_on(&self, lane: &Lane, entry: Entry) -> f64 {
        lane.finish(self.now, entry.size, self.servers[lane.server].work_beside(lane))
    }

    /// Work that just misses its deadline is wasted, and a request that is wrongly set aside still
    /// gets any spare capacity. So the line is strict.
    fn meets_deadline(&self, entry: Entry, lane: usize) -> bool {
        self.finishes_in_time(entry, lane, DEADLINE_MARGIN)
    }

    fn finishes_in_time(&self, entry: Entry, lane: usize, margin: f64) -> bool {
        self.requests[entry.id].request.finish_by.is_none_or(|deadline| {
            margin * (self.finish(lane, entry) + self.model.lanes[lane].uncertainty())
                <= deadline.since(self.now)
        })
    }
}
