//! Compares a model's lanes for one request.

use super::Placement;
use crate::{Policy, lane::Lane, queue::Entry, scheduler::Tracked, shortlist};

/// A lane that has had no work for this many seconds gets a request, in case it has sped up.
const NEGLECT: f64 = 2.0;
/// At most one request in this many is such a sample.
const SAMPLE_EVERY: usize = 16;

/// Seconds that a probation may be overdue before it falls to a request that has only one try.
const RISKY_PROBATION_AFTER: f64 = 60.0;

/// A lane and its cost: seconds to the reply, under the default policy.
#[derive(Clone, Copy)]
pub struct Offer {
    pub lane: usize,
    pub cost: f64,
}

/// The best lanes among some, for one request.
#[derive(Clone, Copy, Default)]
pub struct Offers {
    pub open: Option<Offer>,
    /// Open or not.
    pub any: Option<Offer>,
    /// A lane that needs a request to show how it is doing.
    pub sample: Option<usize>,
    /// Size per second of those that are full. A request that waits is waiting for these.
    pub rate: f64,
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
        self.rate += if open { 0.0 } else { lane.rate };
    }
}

/// Lanes by how willingly a request goes there.
#[derive(Default)]
pub struct Survey {
    pub preferred: Offers,
    pub others: Offers,
    /// Ejected, or already tried by this request.
    pub doubtful: Offers,
    /// An open lane is left to other tenants.
    pub yields: bool,
}

impl Placement<'_> {
    /// Like `survey`, but in a large pool it stops at the shortlist if that settles the matter.
    pub(super) fn quick_survey(&self, entry: Entry) -> Survey {
        self.survey_shortlist(entry).unwrap_or_else(|| self.survey(entry))
    }

    fn survey_shortlist(&self, entry: Entry) -> Option<Survey> {
        if self.policy != Policy::EarliestFinish
            || self.queue.class.starts_sequence
            || self.is_thrifty
        {
            return None;
        }
        let mut survey = self.survey_of(entry, shortlist::of(self.model)?);
        let Offers { open, any: Some(best), .. } = survey.preferred else { return None };
        let pools = self.usable & self.model.pools;
        // A request waits only after every open lane has been looked at, and the model's rate is
        // the line's only if all of its pools are the line's too.
        let may_wait = shortlist::has_all_open(self.model)
            && pools & self.queue.class.affinity.preferred == self.model.pools;
        let is_settled = if may_wait {
            let open_rate: f64 =
                self.model.open_positions().map(|lane| self.model.lanes[lane].rate).sum();
            survey.preferred.rate = self.model.rate - open_rate;
            true
        } else {
            open.is_some_and(|open| {
                open.cost <= best.cost
                    && self.finish(open.lane, entry)
                        <= shortlist::good_enough(self.model, entry.size)
            })
        };
        (is_settled && self.meets_deadline(entry, best.lane)).then_some(survey)
    }

    pub(super) fn survey(&self, entry: Entry) -> Survey {
        self.survey_of(entry, 0..self.model.lanes.len())
    }

    pub(super) fn survey_of(&self, entry: Entry, lanes: impl Iterator<Item = usize>) -> Survey {
        let tracked = &self.requests[entry.id];
        let class = self.queue.class;
        let rows = self.model.rows_to_fit(tracked.request.rows, class.affinity.allowed);
        let may_sample = self.policy == Policy::EarliestFinish
            && !class.starts_sequence
            && self.model.dispatches - self.model.sampled_on >= SAMPLE_EVERY;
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
            // The one that has waited longest, or a few lanes would get every sample.
            let is_next = |other: usize| {
                let other = &self.model.lanes[other];
                !other.ejected && lane.used_at < other.used_at
            };
            if idle
                && may_sample
                && lane.used_at < neglected_before
                && peers.sample.is_none_or(is_next)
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
        let (class, tried) = (self.queue.class, &self.requests[entry.id].tried);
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

    /// A probation may hang or fail, so its request should be able to afford another try. Where no
    /// such request comes, any will do in the end, or the lane would be out for good.
    fn may_try_ejected(&self, lane: &Lane, tracked: &Tracked) -> bool {
        let patience =
            if tracked.can_afford_a_hang(self.now) { 0.0 } else { RISKY_PROBATION_AFTER };
        lane.state.standing.is_due_for_probation(self.now.plus(-patience))
    }

    #[inline(always)]
    fn cost(&self, index: usize, lane: &Lane, entry: Entry) -> f64 {
        let count = self.model.lanes.len();
        let rotation = || ((index + count - self.model.dispatches % count) % count) as f64;
        match self.policy {
            _ if self.queue.class.starts_sequence => {
                let slots = lane.state.spec.sequences.map_or(1, |spec| spec.slots.max(1));
                f64::from(lane.state.sequences + 1) / f64::from(slots)
            }
            Policy::RoundRobin => rotation(),
            Policy::LeastRequest => f64::from(lane.requests) + rotation() / count as f64,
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
