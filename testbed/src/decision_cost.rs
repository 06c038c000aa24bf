//! Times the scheduler alone, with servers that each hold every model.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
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
    let large = Size { servers: 200, models: 50, tenants: 1, waiting: 0 };
    let shared = Size { tenants: 1000, waiting: 100_000, ..large };
    let mut sizes = [0, 1000, 100_000, 1_000_000].map(|waiting| Size { waiting, ..large }).to_vec();
    sizes.extend([
        Size { servers: 20, models: 5, ..shared },
        Size { tenants: 10, ..shared },
        shared,
    ]);
    if !json {
        println!("Simulated. A decision is one arrival, one finish and the dispatch that follows.");
    }
    // Sizes take turns, so that a drift in the machine's speed falls on all of them.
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

/// With nothing `waiting`, every lane is open.
fn measure(size: Size) -> Duration {
    let (mut scheduler, mut random, mut now) =
        (Scheduler::default(), SmallRng::seed_from_u64(1), Time(0));
    let models: Vec<_> = (0..size.models).map(|_| scheduler.add_model()).collect();
    let spec = LaneSpec {
        max_batch: 64,
        instances: 1,
        execution: Execution::Serial,
        queue_limit: None,
        most_rows: None,
        sequences: None,
    };
    for _ in 0..size.servers {
        let server = scheduler.add_server(ServerSpec { pool: 0, gpus: 1, fixed_window: None });
        models.iter().for_each(|&model| scheduler.set_lane(now, server, model, Some(spec)));
        scheduler.handle_health(now, server, Health::Up);
    }
    // Serial lanes hold two requests each.
    let outstanding =
        if size.waiting == 0 { 1000 } else { 2 * size.servers * size.models + size.waiting };
    let tenants: Vec<_> =
        (0..size.tenants).map(|_| scheduler.add_tenant(now, TenantSpec::default())).collect();
    let (mut running, mut spent) = (BinaryHeap::new(), Duration::ZERO);
    let mut arriving: Vec<_> = models.iter().copied().cycle().take(outstanding).collect();
    let mut model_of = std::collections::HashMap::new();
    for round in 0..2 * DECISIONS {
        let requests: Vec<_> = arriving
            .drain(..)
            .map(|model| {
                let caller = random.random_range(0..1000);
                let tenant = tenants[caller as usize % tenants.len()];
                Request { tenant, caller, ..Request::new(model, random.random_range(1..32)) }
            })
            .collect();
        let mut ids = Vec::with_capacity(requests.len());
        let finished = running.pop();
        now = finished.map_or(now, |Reverse((at, _, _))| at);

        let started = Instant::now();
        if let Some(Reverse((_, permit, _))) = finished {
            scheduler.handle_finish(now, permit, Outcome::Served);
        }
        ids.extend(
            requests
                .into_iter()
                .map(|request| (request.model, scheduler.handle_request(now, request))),
        );
        if scheduler.poll_timeout().is_some_and(|at| at <= now) {
            scheduler.handle_timeout(now);
        }
        if round >= DECISIONS {
            spent += started.elapsed();
        }

        model_of.extend(ids.into_iter().map(|(model, id)| (id, model)));
        arriving.extend(finished.and_then(|Reverse((_, _, request))| model_of.remove(&request)));
        while let Some(Event::Dispatch(dispatch)) = scheduler.poll_event() {
            running.push(Reverse((
                now.plus(random.random_range(0.05..0.15)),
                dispatch.permit,
                dispatch.request,
            )));
        }
    }
    spent / DECISIONS
}
