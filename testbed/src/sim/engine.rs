use std::collections::{BTreeMap, HashMap};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidegate_scheduler::{
    self as scheduler, Event, Health, ModelId, PermitId, Request, RequestId, Scheduler, ServerId,
    TenantId, Time, Verdict,
};

use super::{
    Arrivals, Change, End, Outcome, Record, Scenario,
    server::{Batch, Triton, Work},
    setup::add_server,
};

/// The gateway's own intervals, in seconds.
const STATISTICS_POLL: f64 = 0.2;
const PROBE: f64 = 0.5;
const PROBE_TIMEOUT: f64 = 2.0;
/// Nanoseconds. Like the gateway's, timers fire on whole milliseconds.
const TICK: u64 = 1_000_000;
/// Simulated seconds after the last arrival at which a request counts as waiting forever.
const FOREVER: f64 = 3600.0;

enum Happening {
    Send(usize),
    Abandon(RequestId),
    /// Work reaches a server in one of its lives.
    Reach(usize, u32, Work),
    Kick(usize),
    Finish(usize, u32, Batch),
    Reply(PermitId, scheduler::Outcome),
    Change(usize, Change),
    Probe(usize),
    Poll,
}

struct Engine<'a> {
    scenario: &'a Scenario,
    now: Time,
    agenda: BTreeMap<(Time, u64), Happening>,
    planned: u64,
    random: SmallRng,
    /// Apart from `random`, so that every policy meets the same Poisson arrivals.
    jitter: SmallRng,
    scheduler: Scheduler,
    models: Vec<ModelId>,
    tenants: Vec<TenantId>,
    servers: Vec<(ServerId, Triton)>,
    open: HashMap<RequestId, Record>,
    /// Ordered, so that a crash breaks connections in the same order on every run.
    attempts: BTreeMap<PermitId, (RequestId, usize, u32)>,
    in_flight: Vec<u64>,
    outcome: Outcome,
}

pub fn run(scenario: &Scenario) -> Outcome {
    let mut engine = Engine::new(scenario);
    while engine.is_sending() || !engine.open.is_empty() || !engine.attempts.is_empty() {
        assert!(
            engine.seconds() < scenario.seconds + FOREVER,
            "{} requests wait forever",
            engine.open.len()
        );
        let timer = engine.scheduler.poll_timeout().map(|at| Time(at.0.next_multiple_of(TICK)));
        match engine.agenda.first_entry().filter(|next| timer.is_none_or(|at| next.key().0 < at)) {
            Some(next) => {
                engine.now = next.key().0;
                let happening = next.remove();
                engine.handle(happening);
            }
            None => {
                engine.now = engine.now.max(timer.expect("the poll is always planned"));
                engine.scheduler.handle_timeout(engine.now);
            }
        }
        engine.follow_decisions();
    }
    assert!(engine.scheduler.is_idle(), "capacity has leaked");
    engine.outcome
}

impl<'a> Engine<'a> {
    fn new(scenario: &'a Scenario) -> Engine<'a> {
        let (mut scheduler, now) = (Scheduler::new(scenario.settings), Time(0));
        let models: Vec<_> = scenario.models.iter().map(|_| scheduler.add_model()).collect();
        let servers = scenario.servers.iter().map(|server| {
            let id = add_server(&mut scheduler, server, scenario.models.iter().zip(&models));
            (id, Triton::new(*server, models.len()))
        });
        let servers: Vec<_> = servers.collect();
        let tenants =
            scenario.tenants.iter().map(|&spec| scheduler.add_tenant(now, spec)).collect();
        let (agenda, planned, open, attempts) = Default::default();
        let (in_flight, random) = (vec![0; servers.len()], SmallRng::seed_from_u64(scenario.seed));
        let outcome = Outcome { most_in_flight: in_flight.clone(), ..Outcome::default() };
        let mut engine = Engine {
            scenario,
            now,
            agenda,
            planned,
            random,
            jitter: SmallRng::seed_from_u64(!scenario.seed),
            scheduler,
            models,
            tenants,
            servers,
            open,
            attempts,
            in_flight,
            outcome,
        };
        for (index, clients) in scenario.clients.iter().enumerate() {
            let (Arrivals::Closed(count, _) | Arrivals::Burst(count)) = clients.arrivals else {
                engine.plan(clients.from, Happening::Send(index));
                continue;
            };
            (0..count).for_each(|_| engine.plan(clients.from, Happening::Send(index)));
        }
        scenario
            .changes
            .iter()
            .for_each(|&(at, server, change)| engine.plan(at, Happening::Change(server, change)));
        engine.plan(STATISTICS_POLL, Happening::Poll);
        engine
    }

    fn seconds(&self) -> f64 {
        self.now.since(Time(0))
    }

    fn is_sending(&self) -> bool {
        self.seconds() <= self.scenario.seconds
    }

    fn plan(&mut self, after: f64, happening: Happening) {
        self.planned += 1;
        self.agenda.insert((self.now.plus(after), self.planned), happening);
    }

    fn plan_send(&mut self, clients: usize, mean_pause: f64) {
        let pause = -mean_pause * (1.0 - self.random.random::<f64>()).ln();
        self.plan(pause, Happening::Send(clients));
    }

    /// Half a round trip, give or take a tenth.
    fn one_way(&mut self, server: usize) -> f64 {
        self.servers[server].1.spec.round_trip_ms / 2e3 * self.jitter.random_range(1.0..1.1)
    }

    fn handle(&mut self, happening: Happening) {
        match happening {
            Happening::Send(clients) if self.is_sending() => self.send(clients),
            Happening::Abandon(id) if self.open.contains_key(&id) => {
                self.scheduler.handle_cancel(self.now, id);
                self.end(id, End::Abandoned);
            }
            Happening::Reach(server, life, work) if self.servers[server].1.life == life => {
                self.reach(server, work)
            }
            Happening::Kick(server) => self.kick(server),
            Happening::Finish(server, life, batch) if self.servers[server].1.life == life => {
                self.servers[server].1.finish(self.now, &batch);
                self.record_time(&batch);
                batch
                    .work
                    .iter()
                    .for_each(|work| self.reply(server, work.permit, scheduler::Outcome::Served));
                self.kick(server);
            }
            Happening::Reply(permit, outcome) => self.finish(permit, outcome),
            Happening::Change(server, change) => self.change(server, change),
            Happening::Probe(server) => {
                let health = match self.servers[server].1.fault {
                    Some(Change::Crash) => Health::Down,
                    Some(Change::Freeze) => Health::Silent,
                    _ => Health::Up,
                };
                self.scheduler.handle_health(self.now, self.servers[server].0, health);
            }
            Happening::Poll => {
                for (id, triton) in &mut self.servers {
                    for (statistics, &model) in
                        triton.statistics.iter_mut().map(std::mem::take).zip(&self.models)
                    {
                        if triton.spec.has_statistics && statistics.requests > 0 {
                            self.scheduler.handle_statistics(self.now, *id, model, &statistics);
                        }
                    }
                }
                self.plan(STATISTICS_POLL, Happening::Poll);
            }
            _ => {}
        }
    }

    fn send(&mut self, index: usize) {
        let clients = &self.scenario.clients[index];
        let (rows, is_poison) = (
            self.random.random_range(clients.rows.clone()),
            self.random.random_bool(clients.poison),
        );
        if let Arrivals::Poisson(rate) = clients.arrivals {
            self.plan_send(index, 1.0 / rate);
        }
        if let Some(server) = clients.bypass {
            return self.reach(
                server,
                Work { permit: None, model: clients.model, rows, is_poison, arrived: self.now },
            );
        }
        let finish_by = clients.deadline_ms.map(|ms| self.now.plus(ms / 1e3));
        let request = Request {
            tenant: clients.tenant.map(|tenant| self.tenants[tenant]).unwrap_or_default(),
            caller: index as u64,
            finish_by,
            affinity: clients.affinity,
            ..Request::new(self.models[clients.model], rows)
        };
        let id = self.scheduler.handle_request(self.now, request);
        self.open.insert(
            id,
            Record {
                clients: index,
                rows,
                arrived: self.seconds(),
                ended: 0.0,
                end: End::Failed,
                is_poison,
                gpu_seconds: 0.0,
            },
        );
        if self.random.random_bool(clients.abandon) {
            let patience = self.random.random_range(0.0..0.1);
            self.plan(patience, Happening::Abandon(id));
        }
    }

    fn record_time(&mut self, batch: &Batch) {
        let rows: u32 = batch.work.iter().map(|work| work.rows).sum();
        for work in &batch.work {
            let attempt = work.permit.and_then(|permit| self.attempts.get(&permit));
            if let Some(record) = attempt.and_then(|(request, ..)| self.open.get_mut(request)) {
                record.gpu_seconds += batch.seconds * f64::from(work.rows) / f64::from(rows);
            }
        }
    }

    fn end(&mut self, id: RequestId, end: End) {
        let record = self.open.remove(&id).expect("a request ended twice");
        self.outcome.records.push(Record { ended: self.seconds(), end, ..record });
        if let Arrivals::Closed(_, pause) = self.scenario.clients[record.clients].arrivals {
            self.plan_send(record.clients, pause.max(1e-4));
        }
    }

    fn follow_decisions(&mut self) {
        while let Some(event) = self.scheduler.poll_event() {
            match event {
                Event::Refuse { request, why, .. } => self.end(request, End::Refused(why)),
                Event::Abort { permit, .. } => self.finish(permit, scheduler::Outcome::Dropped),
                Event::Dispatch(dispatch) => {
                    let record = *self
                        .open
                        .get(&dispatch.request)
                        .expect("a request was dispatched after its end");
                    let found = self.servers.binary_search_by_key(&dispatch.server, |(id, _)| *id);
                    let server = found.expect("ids are in the order of their servers");
                    self.attempts.insert(dispatch.permit, (dispatch.request, server, record.rows));
                    self.in_flight[server] += u64::from(record.rows);
                    self.outcome.most_in_flight[server] =
                        self.outcome.most_in_flight[server].max(self.in_flight[server]);
                    self.outcome.migrations += u64::from(dispatch.migrated);
                    self.outcome.rescues += u64::from(dispatch.rescue);
                    let model = self.scenario.clients[record.clients].model;
                    let work = Work {
                        permit: Some(dispatch.permit),
                        model,
                        rows: record.rows,
                        is_poison: record.is_poison,
                        arrived: self.now,
                    };
                    let (delay, life) = (self.one_way(server), self.servers[server].1.life);
                    self.plan(delay, Happening::Reach(server, life, work));
                }
            }
        }
    }

    fn reach(&mut self, server: usize, work: Work) {
        match self.servers[server].1.fault {
            Some(Change::Crash) => self.reply(server, work.permit, scheduler::Outcome::Unreachable),
            Some(Change::FailFast) => self.reply(server, work.permit, scheduler::Outcome::Failed),
            _ => {
                self.servers[server].1.accept(Work { arrived: self.now, ..work });
                self.kick(server);
            }
        }
    }

    fn kick(&mut self, server: usize) {
        loop {
            let triton = &mut self.servers[server].1;
            match (triton.start(self.now, &self.scenario.models), triton.life) {
                (Ok(batch), _) if batch.work.iter().any(|work| work.is_poison) => {
                    self.change(server, Change::Crash);
                    return self.plan(2.0, Happening::Change(server, Change::Recover));
                }
                (Ok(mut batch), life) => {
                    if triton.spec.overhead_ms > 0.0 {
                        batch.seconds +=
                            triton.spec.overhead_ms / 1e3 * self.jitter.random_range(0.75..1.25);
                    }
                    self.plan(batch.seconds, Happening::Finish(server, life, batch))
                }
                (Err(Some(at)), _) => {
                    return self.plan(at.since(self.now) + 1e-9, Happening::Kick(server));
                }
                (Err(None), _) => return,
            }
        }
    }

    fn reply(&mut self, server: usize, permit: Option<PermitId>, outcome: scheduler::Outcome) {
        let delay = self.one_way(server);
        permit.into_iter().for_each(|permit| self.plan(delay, Happening::Reply(permit, outcome)));
    }

    fn finish(&mut self, permit: PermitId, outcome: scheduler::Outcome) {
        let Some((request, server, rows)) = self.attempts.remove(&permit) else { return };
        self.in_flight[server] -= u64::from(rows);
        if matches!(outcome, scheduler::Outcome::Crashed | scheduler::Outcome::Unreachable) {
            self.scheduler.handle_health(self.now, self.servers[server].0, Health::Down);
            self.plan(PROBE, Happening::Probe(server));
        }
        if self.scheduler.handle_finish(self.now, permit, outcome) == Verdict::Deliver {
            self.end(
                request,
                if outcome == scheduler::Outcome::Served {
                    End::Served { server }
                } else {
                    End::Failed
                },
            );
        }
    }

    fn change(&mut self, server: usize, change: Change) {
        let triton = &mut self.servers[server].1;
        match change {
            Change::Speed(speed) => triton.spec.speed = speed,
            Change::Recover => triton.fault = None,
            Change::Crash => {
                triton.crash();
                self.outcome.crashes += 1;
                let victims: Vec<_> = self
                    .attempts
                    .iter()
                    .filter(|(_, attempt)| attempt.1 == server)
                    .map(|(&permit, _)| permit)
                    .collect();
                victims.into_iter().for_each(|permit| {
                    self.reply(server, Some(permit), scheduler::Outcome::Crashed)
                });
            }
            fault => triton.fault = Some(fault),
        }
        self.plan(
            PROBE + if change == Change::Freeze { PROBE_TIMEOUT } else { 0.0 },
            Happening::Probe(server),
        );
        self.plan(0.0, Happening::Kick(server));
    }
}
