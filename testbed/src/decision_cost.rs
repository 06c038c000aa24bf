//! Times the scheduler alone, with servers that each hold every model.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;
use tidegate_scheduler::{
    Event, Execution, Health, LaneSpec, Outcome, Request, Scheduler, ServerSpec, TenantSpec, Time,
};

use crate::sample;

const DECISIONS: u32 = 120_000;

#[derive(Clone, Copy)]
struct Size {
    servers: usize,
    models: usize,
    tenants: usize,
    waiting: usize,
}

pub fn run(repeats: u16, json: bool) {
    let usual = Size { servers: 200, models: 50, tenants: 1, waiting: 0 };
    let curve = [3, 30, 200, 1000].into_iter().flat_map(|servers| {
        [0, 100, 1000, 100_000].map(|waiting| Size { servers, waiting, ..usual })
    });
    let shared = [(1, 1), (5, 10), (50, 1000)].map(|(models, tenants)| Size {
        servers: 1000,
        models,
        tenants,
        waiting: 100_000,
    });
    let sizes: Vec<_> = curve.chain(shared).collect();
    if !json {
        println!("Simulated. A decision is one arrival, one finish and the dispatch that follows.");
    }
    // Sizes alternate, so that a drift in the machine's speed falls on all of them.
    for &size in (0..repeats).flat_map(|_| &sizes) {
        let Size { servers, models, tenants, waiting } = size;
        let plural = if tenants == 1 { "" } else { "s" };
        let case = format!("{servers} servers, {models} models, {tenants} tenant{plural}");
        let (subject, us) = (format!("{waiting} waiting"), measure(size).as_secs_f64() * 1e6);
        match json {
            true => sample::print(&case, &subject, json!({ "waiting": waiting, "us": us })),
            false => println!("{us:6.2} us  {case}, {subject}"),
        }
    }
}

/// With nothing `waiting`, half of the servers are idle.
fn measure(size: Size) -> Duration {
    let (mut scheduler, mut random, mut now) =
        (Scheduler::default(), SmallRng::seed_from_u64(1), Time(0));
    let models: Vec<_> = (0..size.models).map(|_| scheduler.add_model()).collect();
    let spec = LaneSpec::new(64, Execution::Serial);
    for _ in 0..size.servers {
        let server = scheduler.add_server(ServerSpec { gpus: 1, ..ServerSpec::default() });
        models.iter().for_each(|&model| scheduler.set_lane(now, server, model, Some(spec)));
        scheduler.handle_health(now, server, Health::Up);
    }
    // A server holds one request that runs, and one that is next.
    let outstanding =
        if size.waiting == 0 { size.servers / 2 } else { 2 * size.servers + size.waiting };
    let tenants: Vec<_> =
        (0..size.tenants).map(|_| scheduler.add_tenant(now, TenantSpec::default())).collect();
    let (mut running, mut spent) = (BinaryHeap::new(), Duration::ZERO);
    let mut arriving: Vec<_> = models.iter().copied().cycle().take(outstanding).collect();
    let mut free_at = HashMap::new();
    for round in 0..2 * DECISIONS {
        let requests: Vec<_> = arriving
            .drain(..)
            .map(|model| {
                let caller = random.random_range(0..1000);
                let tenant = tenants[caller as usize % tenants.len()];
                Request { tenant, caller, ..Request::new(model, random.random_range(1..32)) }
            })
            .collect();
        let finished = running.pop();
        now = finished.map_or(now, |Reverse((at, _))| at);

        let started = Instant::now();
        if let Some(Reverse((_, permit))) = finished {
            scheduler.handle_finish(now, permit, Outcome::Served);
        }
        requests.into_iter().for_each(|request| _ = scheduler.handle_request(now, request));
        if scheduler.poll_timeout().is_some_and(|at| at <= now) {
            scheduler.handle_timeout(now);
        }
        if round >= DECISIONS {
            spent += started.elapsed();
        }

        arriving.extend(finished.map(|_| models[random.random_range(0..models.len())]));
        while let Some(Event::Dispatch(dispatch)) = scheduler.poll_event() {
            let free_at = free_at.entry(dispatch.server).or_insert(now);
            *free_at = now.max(*free_at).plus(random.random_range(0.01..0.03));
            running.push(Reverse((*free_at, dispatch.permit)));
        }
    }
    spent / DECISIONS
}
