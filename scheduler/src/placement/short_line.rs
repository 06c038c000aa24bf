//! Decides by a plan, where the line is short and each lane's next batch can be foreseen.

use smallvec::SmallVec;

use super::{Choice, Placement};
use crate::{
    Policy, Wait,
    lane::Batch,
    plan::{MOST_LANES, MOST_REQUESTS, Move, Outlook, Planner},
    queue::{Entry, Tier},
};

/// With more requests waiting, full windows matter more than their order.
const SHORT_LINE: usize = 2 * MOST_REQUESTS;
/// Seconds. A timer stays until it fires, and a batch's size is only what its client says.
const LONGEST_PAUSE: f64 = 1.0;

type PerLane<T> = SmallVec<[T; MOST_LANES]>;
type PerRequest<T> = SmallVec<[T; MOST_REQUESTS]>;

impl Placement<'_> {
    /// `None` leaves the choice to the general rules. The plan is the same whichever tenant's turn
    /// it is, and its move may be another's.
    pub(super) fn choose_by_plan(&self) -> Option<Choice> {
        let is_plain = self.policy == Policy::EarliestFinish && !self.queue.class.starts_sequence;
        if !self.model.is_small() || !is_plain || self.model.waiting() > SHORT_LINE {
            return None;
        }
        let entries = self.plannable_entries()?;
        let requests = self.lone_batches(&entries[..entries.len().min(MOST_REQUESTS)]);
        let (positions, lanes) =
            self.plannable_lanes(requests.iter().map(|request| request.rows).max()?)?;
        let survey = self.survey(entries[0]);
        // A plan knows no deadlines, so each must hold even behind all the others, on any lane.
        let size = self.queue.size();
        let is_pressed = entries.iter().any(|&entry| {
            !positions.iter().all(|&lane| self.meets_deadline(Entry { size, ..entry }, lane))
        });
        if survey.yields || survey.preferred.sample.is_some() || is_pressed {
            return None;
        }

        let planner = Planner::new(self.now, &lanes, &requests, size, self.model.traffic);
        if let Some(Move { request, lane }) = planner.next_move() {
            return Some(Choice::Planned { entry: entries[request], lane: positions[lane] });
        }
        let why = match lanes.iter().any(Outlook::is_due) {
            // Those beyond the plan may have a use for that lane.
            true if entries.len() > requests.len() => return None,
            true => Wait::FasterServer,
            false => Wait::FullWindows,
        };
        // A lane that is not open has a timer of its own, or a reply to come.
        let next = lanes.iter().filter(|lane| lane.is_open && !lane.is_due());
        let until = next.map(|lane| self.now.plus(lane.due_in.min(LONGEST_PAUSE) + 1e-6)).min();
        Some(Choice::Wait { why, until })
    }

    /// All that wait for the model, tenant by tenant, if they may go in any order and to any server.
    /// One that went by the general rules would take the room that the others are waiting to use.
    fn plannable_entries(&self) -> Option<SmallVec<[Entry; SHORT_LINE]>> {
        let mut entries = SmallVec::new();
        for (_, id) in self.queue.turns(Tier::Regular) {
            let (tenant, line) = (&self.tenants[id], self.queue.line(id)?);
            if tenant.is_bound_by_cap(self.now) || tenant.capped_until(self.now).is_some() {
                return None;
            }
            let priority = line.next()?.rank.1;
            for entry in line.entries() {
                if entry.rank.1 != priority || !self.requests[entry.id].tried.is_empty() {
                    return None;
                }
                entries.push(entry);
            }
        }
        let owes_one = self.queue.first_owed(self.now).is_some() && self.line.len() < entries.len();
        (entries.len() == self.model.waiting() && !owes_one).then_some(entries)
    }

    fn lone_batches(&self, entries: &[Entry]) -> PerRequest<Batch> {
        let (mut batches, mut waited) = (PerRequest::new(), 0.0);
        for entry in entries.iter().rev() {
            // As urgent as any behind it, so that turns count for more than age.
            waited = self.now.since(entry.since).max(waited);
            batches.push(Batch::of(self.requests[entry.id].request.rows, entry.size, waited));
        }
        batches.reverse();
        batches
    }

    /// The positions and outlooks of the lanes that take `rows`, if there is a choice and all have one.
    fn plannable_lanes(&self, rows: u32) -> Option<(PerLane<usize>, PerLane<Outlook>)> {
        let (mut positions, mut outlooks) = (PerLane::new(), PerLane::new());
        for (position, lane) in self.model.lanes.iter().enumerate() {
            if !lane.takes(self.usable, rows) {
                continue;
            }
            let is_preferred = self.queue.class.affinity.preferred.contains(lane.pool);
            if !is_preferred || !self.servers[lane.server].is_devoted_to(self.now, lane) {
                return None;
            }
            positions.push(position);
            outlooks.push(lane.outlook(self.now, &self.model.traffic)?);
        }
        (positions.len() > 1).then_some((positions, outlooks))
    }
}
