//! A sequence's state lives on one server. Its start waits in the queue for a free slot; each
//! later step goes to that server as soon as the one before it has finished.

use std::collections::VecDeque;

use super::{Permit, Scheduler, State, dispatch::Way};
use crate::{Health, ModelId, Outcome, Refusal, RequestId, ServerId, Time, Verdict, Wait};

pub type Key = (ModelId, Box<[u8]>);

/// Triton's slots bound its sequences, but a server without a configuration has none.
const MAX_SEQUENCES: usize = 100_000;
/// Seconds by which a pin outlasts the server's idle limit, so that it never ends first.
const IDLE_MARGIN: f64 = 0.5;
/// Seconds for which the next step of a lost sequence is told so, if the idle limit is shorter.
const REMEMBER_LOSS: f64 = 60.0;

#[derive(Debug, Default)]
pub struct Sequence {
    home: Home,
    /// The step that is queued or running.
    current: Option<RequestId>,
    later: VecDeque<RequestId>,
    idle_since: Time,
    idle_limit: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Home {
    #[default]
    None,
    /// `started` is false until the server has accepted the first step.
    On {
        server: ServerId,
        started: bool,
    },
    Lost,
}

impl Sequence {
    fn server(&self) -> Option<ServerId> {
        if let Home::On { server, .. } = self.home { Some(server) } else { None }
    }

    pub fn is_on(&self, server: ServerId) -> bool {
        self.server() == Some(server)
    }
}

impl Scheduler {
    fn key_of(&self, id: RequestId) -> Option<Key> {
        let request = &self.requests[id].request;
        Some((request.model, request.step.as_ref()?.key.clone()))
    }

    /// Takes another scheduler's word for where a sequence lives, or that it has ended.
    pub fn adopt_sequence(
        &mut self,
        now: Time,
        model: ModelId,
        key: &[u8],
        server: Option<ServerId>,
    ) {
        let key: Key = (model, key.into());
        let has_lane = |server: &ServerId| {
            self.models.get(model).is_some_and(|model| model.position(*server).is_some())
        };
        let known = self.sequences.get(&key);
        let is_settled = known.is_some_and(|known| known.current.is_some());
        if is_settled
            || known.is_none() && (server.is_none() || self.sequences.len() >= MAX_SEQUENCES)
        {
            return;
        }
        let home = match server {
            Some(server) if has_lane(&server) => Home::On { server, started: true },
            Some(_) => Home::Lost,
            None => Home::None,
        };
        self.sequences.entry(key.clone()).or_default().idle_since = now;
        self.set_home(&key, home);
        if home == Home::None {
            self.sequences.remove(&key);
            self.pump(now, model);
        }
    }

    pub(super) fn join_sequence(&mut self, now: Time, id: RequestId) {
        let Some(key) = self.key_of(id) else { return };
        if self.sequences.len() >= MAX_SEQUENCES && !self.sequences.contains_key(&key) {
            return self.refuse(now, id, Refusal::TooManySequences);
        }
        // As in Triton, only a sequence that finds no slot can time out.
        if self.sequences.contains_key(&key) || self.has_free_slot(id) {
            self.requests[id].request.start_by = None;
        }
        let sequence = self.sequences.entry(key.clone()).or_default();
        if sequence.current.is_some() {
            sequence.later.push_back(id);
            self.note_waiting(id, Wait::PreviousStep);
        } else {
            sequence.current = Some(id);
            self.run_step(now, &key, id);
        }
    }

    fn has_free_slot(&self, id: RequestId) -> bool {
        let request = &self.requests[id].request;
        let mut lanes = self.models.get(request.model).into_iter().flat_map(|model| &model.lanes);
        lanes.any(|lane| {
            lane.takes(request.affinity.allowed, request.rows) && lane.has_sequence_slot()
        })
    }

    fn run_step(&mut self, now: Time, key: &Key, id: RequestId) {
        let starts = self.requests[id].request.step.as_ref().is_some_and(|step| step.start);
        let may_restart =
            self.tenants[self.requests[id].request.tenant].capped_until(now).is_none();
        match self.sequences[key].home {
            // A new start replaces the old sequence, and so frees its slot on the server.
            Home::On { server, .. }
                if !starts || may_restart && self.servers[server].health == Health::Up =>
            {
                self.dispatch(now, id, server, Way::Plain);
            }
            Home::Lost if !starts => self.refuse(now, id, Refusal::SequenceLost),
            // A step without a start goes anywhere, and gets the server's own error.
            _ => {
                self.set_home(key, Home::None);
                self.enqueue(now, id);
            }
        }
    }

    /// Called on every dispatch.
    pub(super) fn pin_sequence(&mut self, id: RequestId, server: ServerId) {
        if self.requests[id].request.step.as_ref().is_some_and(|step| step.start)
            && let Some(key) = self.key_of(id).filter(|key| !self.sequences[key].is_on(server))
        {
            self.set_home(&key, Home::On { server, started: false });
        }
    }

    fn set_home(&mut self, key: &Key, home: Home) {
        let Some(sequence) = self.sequences.get_mut(key) else { return };
        let from = sequence.server();
        sequence.home = home;
        let Some(model) = self.models.get_mut(key.0) else { return };
        if let Some(lane) = from.and_then(|server| model.lane_mut(server)) {
            lane.state.sequences = lane.state.sequences.saturating_sub(1);
        }
        if let Some(lane) = sequence.server().and_then(|server| model.lane_mut(server)) {
            lane.state.sequences += 1;
            sequence.idle_limit = lane
                .state
                .spec
                .sequences
                .map_or(REMEMBER_LOSS, |spec| spec.idle_limit.as_secs_f64());
        }
    }

    /// Records what an attempt did to its sequence, whether or not its client still waits.
    pub(super) fn follow_step(&mut self, id: RequestId, outcome: Outcome) {
        let Some(key) = self.key_of(id) else { return };
        let ends = self.requests[id].request.step.as_ref().is_some_and(|step| step.end);
        let Home::On { server, started } = self.sequences[&key].home else { return };
        let home = match outcome {
            Outcome::Served | Outcome::Failed if ends => Home::None,
            _ if self.servers[server].retired => Home::Lost,
            Outcome::Served | Outcome::Failed | Outcome::Expired => {
                Home::On { server, started: true }
            }
            Outcome::Invalid | Outcome::Full | Outcome::Declined | Outcome::Unreachable
                if !started =>
            {
                Home::None
            }
            Outcome::Invalid | Outcome::Full => return,
            Outcome::Declined
            | Outcome::Unreachable
            | Outcome::Broken
            | Outcome::Crashed
            | Outcome::WorkerCrashed
            | Outcome::Dropped => Home::Lost,
        };
        self.set_home(&key, home);
    }

    pub(super) fn judge_step(&mut self, now: Time, permit: &Permit, outcome: Outcome) -> Verdict {
        let id = permit.request;
        self.follow_step(id, outcome);
        match (self.key_of(id).map(|key| self.sequences[&key].home), outcome) {
            (_, Outcome::Served | Outcome::Failed | Outcome::Expired | Outcome::Invalid) => {
                Verdict::Deliver
            }
            (Some(Home::Lost), _) => {
                self.refuse(now, id, Refusal::SequenceLost);
                Verdict::Discard
            }
            // No state exists, so another server will do if nothing ran.
            (Some(Home::None), _) => self.judge(now, permit, outcome),
            _ => Verdict::Deliver,
        }
    }

    /// A step has ended, and nothing of it is left on a server.
    pub(super) fn leave_sequence(&mut self, now: Time, key: Key, id: RequestId) {
        let Some(sequence) = self.sequences.get_mut(&key) else { return };
        if sequence.current != Some(id) {
            return sequence.later.retain(|&step| step != id);
        }
        sequence.idle_since = now;
        // While there is no current step, a refusal cannot come back here to start the next.
        sequence.current = None;
        while let Some(sequence) = self.sequences.get_mut(&key) {
            let Some(next) = sequence.later.pop_front() else {
                if sequence.home == Home::None {
                    self.sequences.remove(&key);
                }
                return;
            };
            self.run_step(now, &key, next);
            if self.requests.get(next).is_some_and(|tracked| tracked.state != State::Ended) {
                self.sequences.entry(key).or_default().current = Some(next);
                return;
            }
        }
    }

    pub(super) fn lose_sequences(
        &mut self,
        now: Time,
        is_lost: impl Fn(ModelId, ServerId) -> bool,
    ) {
        let lost = self.sequences.iter().filter(|((model, _), sequence)| {
            matches!(sequence.home, Home::On { server, started } if is_lost(*model, server)
                && (started || sequence.current.is_none()))
        });
        for key in lost.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.set_home(&key, Home::Lost);
            self.sequences.entry(key).or_default().idle_since = now;
        }
    }

    pub(super) fn expire_sequences(&mut self, now: Time) {
        let expired = self.sequences.iter().filter(|(_, sequence)| {
            let floor = if sequence.home == Home::Lost { REMEMBER_LOSS } else { 0.0 };
            sequence.current.is_none()
                && now.since(sequence.idle_since) > sequence.idle_limit.max(floor) + IDLE_MARGIN
        });
        for key in expired.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.set_home(&key, Home::None);
            self.sequences.remove(&key);
        }
    }
}
