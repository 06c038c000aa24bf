//! Decides by a plan, where the line is short and each lane's next batch can be foreseen.

use smallvec::SmallVec;

use super::{Choice, Placement};
use crate::{
    Policy, Wait,
    lane::Batch,
    plan::{MOST_LANES, MOST_REQUESTS, Outlook, Planner, Step},
    queue::Entry,
};

/// With more requests waiting, full windows matter more than their order.
const SHORT_LINE: usize = 2 * MOST_REQUESTS;

type PerLane<T> = SmallVec<[T; MOST_LANES]>;
type PerRequest<T> = SmallVec<[T; MOST_REQUESTS]>;

impl Placement<'_> {
    /// `None` leaves the choice to the general rules.
    pub(super) fn choose_by_plan(&self, queued: f64) -> Option<Choice> {
        let is_plain = self.policy == Policy::EarliestFinish
            && !self.class.starts_sequence
            && !self.is_thrifty;
        if !self.model.is_small() || !is_plain || self.model.waiting() > SHORT_LINE {
            return None;
        }
        let entries: PerRequest<_> = self.line.entries().take(MOST_REQUESTS).collect();
        let requests = self.plannable_requests(&entries)?;
        let (positions, lanes) =
            self.plannable_lanes(requests.iter().map(|request| request.rows).max()?)?;
        let survey = self.survey(entries[0]);
        let is_on_time = self.meets_deadline(entries[0], survey.preferred.any?.lane);
        if survey.yields || survey.preferred.sample.is_some() || !is_on_time {
            return None;
        }

        let planner = Planner::new(self.now, &lanes, &requests, queued, self.model.traffic);
        let step = planner
            .next_step(|step| self.meets_deadline(entries[step.request], positions[step.lane]));
        if let Some(Step { request, lane }) = step {
            return Some(Choice::Planned { entry: entries[request], lane: positions[lane] });
        }
        let why =
            if lanes.iter().any(Outlook::is_due) { Wait::FasterServer } else { Wait::FullWindows };
        // A lane that is not open has a timer of its own, or a reply to come.
        let next = lanes.iter().filter(|lane| lane.is_open && !lane.is_due());
        let until = next.map(|lane| self.now.plus(lane.due_in + 1e-6)).min();
        Some(self.choose_late().unwrap_or(Choice::Wait { why, until }))
    }

    /// `None` unless they may go in any order, and to any server.
    fn plannable_requests(&self, entries: &[Entry]) -> Option<PerRequest<Batch>> {
        let priority = entries.first()?.rank.1;
        if self.line.entries().any(|entry| entry.rank.1 != priority) {
            return None;
        }
        let (mut requests, mut waited) = (PerRequest::new(), 0.0);
        for entry in entries.iter().rev() {
            let tracked = Some(&self.requests[entry.id]).filter(|it| it.tried.is_empty())?;
            // As urgent as any behind it, so that callers' turns count for more than age.
            waited = self.now.since(entry.since).max(waited);
            requests.push(Batch::of(tracked.request.rows, entry.size, waited));
        }
        requests.reverse();
        Some(requests)
    }

    /// The positions and outlooks of the lanes that take `rows`, if there is a choice and all have one.
    fn plannable_lanes(&self, rows: u32) -> Option<(PerLane<usize>, PerLane<Outlook>)> {
        let (mut positions, mut outlooks) = (PerLane::new(), PerLane::new());
        for (position, lane) in self.model.lanes.iter().enumerate() {
            if !lane.takes(self.usable, rows) {
                continue;
            }
            let is_preferred = self.class.affinity.preferred.contains(lane.pool);
            if !is_preferred || !self.servers[lane.server].is_devoted_to(self.now, lane) {
                return None;
            }
            positions.push(position);
            outlooks.push(lane.outlook(self.now, &self.model.traffic)?);
        }
        (positions.len() > 1).then_some((positions, outlooks))
    }
}
