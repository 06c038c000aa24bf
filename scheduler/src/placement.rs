//! Chooses the next request of a tenant's line, and its lane. It changes nothing.

use slotmap::SlotMap;

use crate::{
    ModelId, Policy, Pools, RequestId, ServerId, TenantId, Time, Wait,
    lane::Lane,
    model::Model,
    queue::{Class, Entry, Line},
    scheduler::{Server, Tracked},
    tenant::Tenant,
};

/// How far into the line a lane looks for a request that suits it.
const LOOKAHEAD: usize = 8;
/// A lane that has had no work for this many seconds gets a request, in case it has sped up.
const NEGLECT: f64 = 2.0;
/// At most one request in this many is such a sample.
const SAMPLE_EVERY: usize = 16;

/// Seconds that a trial may be overdue before it falls to a request that has only one try.
const RISKY_TRIAL_AFTER: f64 = 60.0;

/// A request keeps its place in line while it has this many times the time that it should need.
const DEADLINE_MARGIN: f64 = 2.0;

pub enum Choice {
    Send {
        entry: Entry,
        lane: usize,
        migrated: bool,
        sample: bool,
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
    pub class: Class,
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

/// A lane and its cost: seconds to the reply, under the default policy.
#[derive(Clone, Copy)]
struct Offer {
    lane: usize,
    cost: f64,
}

/// The best lanes among some, for one request.
#[derive(Clone, Copy, Default)]
struct Offers {
    open: Option<Offer>,
    /// Open or not.
    any: Option<Offer>,
    /// A lane that needs a request to show how it is doing.
    sample: Option<usize>,
    /// Size per second of all of them together.
    rate: f64,
}

impl Offers {
    fn add(&mut self, offer: Offer, lane: &Lane, open: bool) {
        let improves = |best: Option<Offer>| best.is_none_or(|best| offer.cost < best.cost);
        if improves(self.any) {
            self.any = Some(offer);
        }
        if open && improves(self.open) {
            self.open = Some(offer);
        }
        self.rate += lane.rate;
    }
}

/// Lanes by how willingly a request goes there.
#[derive(Default)]
struct Survey {
    preferred: Offers,
    others: Offers,
    /// Ejected, or already tried by this request.
    doubtful: Offers,
    /// An open lane is left to other tenants.
    yields: bool,
}

impl Placement<'_> {
    /// `queued` is the size of all tenants' lines together.
    pub fn choose(&self, queued: f64) -> Choice {
        if let Some(choice) = self.choose_in_long_line(queued) {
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
    fn choose_in_long_line(&self, queued: f64) -> Option<Choice> {
        let entry = self.line.entries().next().filter(|_| self.model.rate > 0.0)?;
        let line_lasts = (queued.max(self.backlog) - entry.size) / self.model.rate;
        if self.model.open.len() > 1 + self.model.lanes.len() / 8
            || self.policy != Policy::EarliestFinish
        {
            return None;
        }
        let offers = self
            .survey_of(
                entry,
                self.model.open.iter().filter_map(|&server| self.model.position(server)),
            )
            .preferred;
        let lane = offers.open.filter(|_| offers.sample.is_none())?.lane;
        (self.finish(lane, entry) <= line_lasts && self.meets_deadline(entry, lane))
            .then_some(Choice::Send { entry, lane, migrated: false, sample: false })
    }

    /// The best lane for the line's only request, among those that are full of others' work.
    pub fn choose_overdraft(&self, several: bool) -> Option<usize> {
        let entry = self.line.entries().next().filter(|_| self.policy == Policy::EarliestFinish)?;
        let rows = self.requests[entry.id].request.rows;
        let pools = self.usable & self.class.affinity.preferred;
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
        let survey = self.survey(entry);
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
                _ if self.class.starts_sequence => wait(Wait::SequenceSlot),
                _ => wait(Wait::FullWindows),
            };
        };
        if self.policy != Policy::EarliestFinish || self.class.starts_sequence {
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
        let (lane, affinity) = (&self.model.lanes[slow], self.class.affinity);
        let gains = |entry: Entry, size_ahead: f64| {
            let tracked = &self.requests[entry.id];
            let turn_comes_in = size_ahead / rate.max(f64::MIN_POSITIVE);
            self.finish(slow, entry) <= self.finish(fast, entry) + turn_comes_in
                && lane.fits(self.model.rows_to_fit(tracked.request.rows, affinity.allowed))
                && !tracked.tried.contains(&lane.server)
                && self.meets_deadline(entry, slow)
        };
        let line = self.line.entries();
        let last = line.clone().next_back()?;
        let mut ahead = 0.0;
        let near = line.skip(position).take(LOOKAHEAD).find(|&entry| {
            ahead += entry.size;
            gains(entry, ahead - entry.size)
        });
        near.or_else(|| gains(last, self.backlog - last.size).then_some(last))
    }

    /// Every preferred lane is full, and there are others.
    fn migrate(&self, entry: Entry, survey: &Survey) -> Choice {
        let due = entry.since + self.class.affinity.migrate_after;
        let (Some(away), Some(home)) = (survey.others.open, survey.preferred.any) else {
            return Choice::Wait {
                why: Wait::PreferredPool,
                until: (due > self.now).then_some(due),
            };
        };
        if due > self.now {
            return Choice::Wait { why: Wait::PreferredPool, until: Some(due) };
        }
        let entry = match self.policy == Policy::EarliestFinish && !self.class.starts_sequence {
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

    fn survey(&self, entry: Entry) -> Survey {
        self.survey_of(entry, 0..self.model.lanes.len())
    }

    fn survey_of(&self, entry: Entry, lanes: impl Iterator<Item = usize>) -> Survey {
        let tracked = &self.requests[entry.id];
        let class = self.class;
        let rows = self.model.rows_to_fit(tracked.request.rows, class.affinity.allowed);
        let may_sample = self.policy == Policy::EarliestFinish
            && !class.starts_sequence
            && self.model.turn - self.model.sampled_on >= SAMPLE_EVERY;
        let neglected_before = self.now.plus(-NEGLECT);

        let mut survey = Survey::default();
        let mut has_home = false;
        for (index, lane) in lanes.map(|index| (index, &self.model.lanes[index])) {
            if !lane.takes(self.usable, rows) {
                continue;
            }
            let tried = tracked.tried.contains(&lane.server);
            if tried && tracked.runs_on(lane.server) {
                continue;
            }
            let preferred = class.affinity.preferred.contains(lane.pool);
            let offer = Offer { lane: index, cost: self.cost(index, lane, entry) };
            let yields = lane.open && self.yields(lane);
            survey.yields |= yields;
            let open = lane.open && !yields && (!class.starts_sequence || lane.has_sequence_slot());
            let idle = open && lane.requests == 0 && !tried;
            let peers = if preferred { &mut survey.preferred } else { &mut survey.others };
            if lane.ejected || tried {
                if idle && self.may_try_ejected(lane, tracked) {
                    peers.sample = Some(index);
                }
                survey.doubtful.add(offer, lane, open);
                continue;
            }
            has_home |= preferred;
            peers.add(offer, lane, open);
            if idle
                && may_sample
                && lane.used_at < neglected_before
                && self.meets_deadline(entry, index)
            {
                peers.sample = Some(index);
            }
        }
        if has_home && survey.others.open.is_some() {
            survey.others.open = self.best_starving(entry, rows);
        }
        survey
    }

    /// The best open lane, outside the preferred pools, whose server has a GPU to spare.
    fn best_starving(&self, entry: Entry, rows: u32) -> Option<Offer> {
        let (class, tried) = (self.class, &self.requests[entry.id].tried);
        let lanes = self.model.lanes.iter().enumerate().filter(|(_, lane)| {
            lane.open
                && !lane.ejected
                && lane.takes(self.usable, rows)
                && !self.yields(lane)
                && !class.affinity.preferred.contains(lane.pool)
                && (!class.starts_sequence || lane.has_sequence_slot())
                && !tried.contains(&lane.server)
                && self.servers[lane.server].is_starving()
        });
        let offers =
            lanes.map(|(index, lane)| Offer { lane: index, cost: self.cost(index, lane, entry) });
        offers.min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    /// A trial may hang or fail, so its request should be able to afford another try. Where no
    /// such request comes, any will do in the end, or the lane would be out for good.
    fn may_try_ejected(&self, lane: &Lane, tracked: &Tracked) -> bool {
        let patience = if tracked.can_afford_a_hang(self.now) { 0.0 } else { RISKY_TRIAL_AFTER };
        lane.state.standing.is_due_for_trial(self.now.plus(-patience))
    }

    #[inline(always)]
    fn cost(&self, index: usize, lane: &Lane, entry: Entry) -> f64 {
        let count = self.model.lanes.len();
        let turn = || ((index + count - self.model.turn % count) % count) as f64;
        match self.policy {
            _ if self.class.starts_sequence => {
                let slots = lane.state.spec.sequences.map_or(1, |spec| spec.slots.max(1));
                f64::from(lane.state.sequences + 1) / f64::from(slots)
            }
            Policy::RoundRobin => turn(),
            Policy::LeastRequest => f64::from(lane.requests) + turn() / count as f64,
            Policy::EarliestFinish if self.is_thrifty => lane.estimate(entry.size),
            // The last term spreads requests while nothing has been measured.
            Policy::EarliestFinish => {
                self.finish_on(lane, entry)
                    + lane.cost_to_others(entry.size)
                    + 1e-9 * f64::from(lane.requests)
            }
        }
    }
}
