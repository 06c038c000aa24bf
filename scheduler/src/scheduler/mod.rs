mod demand;
mod dispatch;
mod outcome;
mod preload;
mod quarantine;
mod sequence;
mod server;
mod slices;
mod tenants;
#[cfg(test)]
mod tests;
mod topology;
mod turns;
mod watchdog;

use std::collections::{BTreeSet, HashMap, VecDeque};

use slotmap::SlotMap;
use smallvec::SmallVec;

pub(crate) use self::server::Server;
use crate::{
    Event, LaneStatus, ModelId, PermitId, Refusal, Request, RequestId, ServerId, Settings, Slice,
    TenantId, Time, Wait,
    lane::{Lane, Load},
    model::Model,
    queue::{Class, Rank},
    tenant::{Charge, Tenant},
};

/// The central queue, and everything known about the servers behind it.
///
/// Inputs are named `handle_*` or `set_*`, and take the time, which must not go back. After
/// each, call [`poll_event`](Self::poll_event) until it is empty, and arrange for
/// [`handle_timeout`](Self::handle_timeout) at [`poll_timeout`](Self::poll_timeout).
///
/// A request ends exactly once: by a [`Verdict::Deliver`](crate::Verdict::Deliver), an
/// [`Event::Refuse`] or [`handle_cancel`](Self::handle_cancel). Every dispatched permit must be
/// passed to [`handle_finish`](Self::handle_finish), also after its request has ended.
#[derive(Debug)]
pub struct Scheduler {
    settings: Settings,
    tenants: SlotMap<TenantId, Tenant>,
    /// Has the requests that name no tenant.
    default_tenant: TenantId,
    /// For tenants that have not been given one.
    usual_slice: Slice,
    servers: SlotMap<ServerId, Server>,
    models: SlotMap<ModelId, Model>,
    requests: SlotMap<RequestId, Tracked>,
    permits: SlotMap<PermitId, Permit>,
    sequences: HashMap<sequence::Key, sequence::Sequence>,
    trials: Vec<quarantine::Trial>,
    /// Models with work that a starving server of another pool could take.
    spilling: BTreeSet<ModelId>,
    /// Models with work that was kept off an open lane for another tenant's sake.
    yielding: BTreeSet<ModelId>,
    timers: BTreeSet<(Time, Timer)>,
    next_sweep: Time,
    arrivals: u64,
    events: VecDeque<Event>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Expire(RequestId),
    Open(ModelId, ServerId),
    Wake(ModelId),
}

/// A request, from its arrival until it has ended and its last attempt is finished.
#[derive(Debug)]
pub(crate) struct Tracked {
    pub request: Request,
    arrived: Time,
    rank: Rank,
    state: State,
    attempts: SmallVec<[(PermitId, ServerId); 1]>,
    /// Servers to avoid, each listed once.
    pub tried: Vec<ServerId>,
    history: outcome::History,
    waited_for: Option<Wait>,
    expires: Option<Time>,
    /// Its timer has fired once, just before its deadline.
    is_nearly_due: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// In a queue, perhaps beside an attempt that seems stuck.
    Queued(Class),
    /// Behind an earlier step of its sequence, or awaiting trial.
    Held,
    Running,
    Ended,
}

impl Tracked {
    pub fn runs_on(&self, server: ServerId) -> bool {
        self.attempts.iter().any(|&(_, on)| on == server)
    }

    pub fn can_afford_a_hang(&self, now: Time) -> bool {
        self.request.repeatable
            && self.tried.is_empty()
            && self
                .request
                .finish_by
                .is_none_or(|deadline| deadline.since(now) > 2.0 * watchdog::MIN_OVERDUE)
    }
}

#[derive(Debug)]
struct Permit {
    request: RequestId,
    model: ModelId,
    server: ServerId,
    tenant: TenantId,
    load: Load,
    charge: Charge,
    /// Its server's integral of crowding when it was sent.
    crowding: f64,
    is_opportunistic: bool,
    /// It is beyond its lane's window.
    is_overdraft: bool,
    migrated: bool,
    on_trial: bool,
    /// Found overdue, or on a silent server. Its time says nothing about speed.
    stuck: bool,
    /// Its reply has begun to reach the client.
    answering: bool,
    aborted: bool,
}

impl Default for Scheduler {
    fn default() -> Self {
        Scheduler::new(Settings::default())
    }
}

impl Scheduler {
    pub fn new(settings: Settings) -> Scheduler {
        let mut tenants = SlotMap::default();
        Scheduler {
            settings,
            default_tenant: tenants.insert(Tenant::default()),
            tenants,
            usual_slice: Slice::default(),
            servers: SlotMap::default(),
            models: SlotMap::default(),
            requests: SlotMap::default(),
            permits: SlotMap::default(),
            sequences: HashMap::new(),
            trials: Vec::new(),
            spilling: BTreeSet::new(),
            yielding: BTreeSet::new(),
            timers: BTreeSet::new(),
            next_sweep: Time::default(),
            arrivals: 0,
            events: VecDeque::new(),
        }
    }

    pub fn handle_request(&mut self, now: Time, mut request: Request) -> RequestId {
        self.arrivals += 1;
        // Sizes come from the network, and are summed and divided by.
        request.size = if request.size >= 1.0 { request.size.min(1e12) } else { 1.0 };
        request.repeatable &= request.step.is_none();
        let is_known = |id| self.tenants.get(id).is_some_and(|tenant: &Tenant| !tenant.retired);
        let has_left = !is_known(request.tenant) && request.tenant != TenantId::default();
        if !is_known(request.tenant) {
            request.tenant = self.default_tenant;
        }
        self.tenants[request.tenant].requests += 1;
        let (model, is_step) = (request.model, request.step.is_some());
        let id = self.requests.insert(Tracked {
            rank: (request.caller, request.priority, self.arrivals),
            request,
            arrived: now,
            state: State::Held,
            attempts: SmallVec::new(),
            tried: Vec::new(),
            history: outcome::History::default(),
            waited_for: None,
            expires: None,
            is_nearly_due: false,
        });
        if has_left {
            self.refuse(now, id, Refusal::NoTenant);
        } else if is_step {
            self.join_sequence(now, id);
        } else {
            self.enqueue(now, id);
        }
        if !self.is_behind_many(id) {
            self.pump(now, model);
            self.try_overdraft(now, id);
        }
        // Placement names its reason only where it had an open lane to consider.
        let is_up =
            |model: &Model| !model.open.is_empty() || model.lanes.iter().any(|lane| lane.available);
        self.note_waiting(
            id,
            if self.models.get(model).is_none_or(is_up) {
                Wait::FullWindows
            } else {
                Wait::NoServer
            },
        );
        id
    }

    /// The client has gone. Attempts that are out run on, as the GPU does.
    pub fn handle_cancel(&mut self, now: Time, id: RequestId) {
        if let Some(model) = self.end(now, id) {
            self.pump(now, model);
        }
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.fire_timers(now);
        if now >= self.next_sweep {
            self.next_sweep = now + watchdog::SWEEP_INTERVAL;
            self.sweep(now);
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let sweep =
            (!self.requests.is_empty() || !self.sequences.is_empty()).then_some(self.next_sweep);
        self.poll_timer().into_iter().chain(sweep).min()
    }

    /// Like `poll_timeout` without the periodic sweep, for a caller that wakes often enough anyway.
    pub fn poll_timer(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn waiting(&self, model: ModelId) -> usize {
        self.models.get(model).map_or(0, Model::waiting)
    }

    pub fn lanes(&self, model: ModelId) -> impl Iterator<Item = LaneStatus> {
        let lanes = self.models.get(model).into_iter().flat_map(|model| &model.lanes);
        lanes.filter(|lane| !lane.state.retired).map(Lane::status)
    }

    /// Whether the server has work in flight, or open sequences.
    pub fn is_busy(&self, server: ServerId) -> bool {
        let mut lanes =
            self.models.values().filter_map(|model| model.lanes.get(model.position(server)?));
        self.in_flight(server) > 0 || lanes.any(|lane| lane.state.sequences > 0)
    }

    /// Attempts that the server has not answered yet.
    pub fn in_flight(&self, server: ServerId) -> u32 {
        self.servers.get(server).map_or(0, |server| server.requests)
    }

    /// No request is known and no capacity is held.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
            && self.permits.is_empty()
            && self.tenants.values().all(|t| t.requests == 0 && t.running == 0 && !t.has_overdraft)
            && self.servers.values().all(|server| {
                server.requests == 0 && !server.hosts_trial && server.right_of_way.is_none()
            })
            && self
                .models
                .values()
                .all(|model| model.waiting() == 0 && model.lanes.iter().all(|l| l.requests == 0))
    }

    fn refuse(&mut self, now: Time, id: RequestId, why: Refusal) {
        let waited_for = self.reason_for_wait(now, id);
        if self.end(now, id).is_some() {
            self.events.push_back(Event::Refuse { request: id, why, waited_for });
        }
    }

    /// Ends a request, and returns its model unless it had ended before.
    fn end(&mut self, now: Time, id: RequestId) -> Option<ModelId> {
        let model =
            self.requests.get(id).filter(|tracked| tracked.state != State::Ended)?.request.model;
        self.leave_queue(id, State::Ended);
        self.forget_if_done(now, id);
        Some(model)
    }

    fn forget_if_done(&mut self, now: Time, id: RequestId) {
        let is_done =
            |tracked: &Tracked| tracked.state == State::Ended && tracked.attempts.is_empty();
        if self.requests.get(id).is_some_and(is_done)
            && let Some(Tracked { request, .. }) = self.requests.remove(id)
        {
            self.tenants[request.tenant].requests -= 1;
            if let Some(step) = request.step {
                self.leave_sequence(now, (request.model, step.key), id);
            }
        }
    }

    fn abort(&mut self, id: PermitId) {
        if let Some(permit) = self.permits.get_mut(id).filter(|permit| !permit.aborted) {
            permit.aborted = true;
            self.events.push_back(Event::Abort { request: permit.request, permit: id });
        }
    }
}
