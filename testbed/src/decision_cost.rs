//! Times the scheduler alone, with 200 servers that each hold 50 models.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidegate_scheduler::{
    Event, Execution, Health, LaneSpec, Outcome, Request, Scheduler, ServerSpec, Time,
};

const SERVERS: usize = 200;
const MODELS: usize = 50;
const DECISIONS: u32 = 300_000;

pub fn run() {
    println!(
        "Simulated: {SERVERS} servers, {MODELS} models. A decision is one arrival, one finish and the dispatch that follows."
    );
    println!("{:>10} {:>18}", "waiting", "us per decision");
    for waiting in [0, 1000, 10_000, 100_000, 1_000_000] {
        let mut repeats = [0; 3].map(|_| measure(waiting).as_secs_f64() * 1e6);
        repeats.sort_by(f64::total_cmp);
        println!("{waiting:>10} {:>10.2} ({:.2} to {:.2})", repeats[1], repeats[0], repeats[2]);
    }
}

/// With nothing `waiting`, every lane is open, which is the most that placement must compare.
fn measure(waiting: usize) -> Duration {
    let (mut scheduler, mut random, mut now) =
        (Scheduler::default(), SmallRng::seed_from_u64(1), Time(0));
    let models: Vec<_> = (0..MODELS).map(|_| scheduler.add_model()).collect();
    let spec = LaneSpec {
        max_batch: 64,
        instances: 1,
        execution: Execution::Serial,
        queue_limit: None,
        sequences: None,
    };
    for _ in 0..SERVERS {
        let server = scheduler.add_server(ServerSpec { pool: 0, gpus: 1, fixed_window: None });
        models.iter().for_each(|&model| scheduler.set_lane(now, server, model, Some(spec)));
        scheduler.handle_health(now, server, Health::Up);
    }
    // Serial lanes hold two requests each.
    let outstanding = if waiting == 0 { 1000 } else { 2 * SERVERS * MODELS + waiting };
    let (mut running, mut spent) = (BinaryHeap::new(), Duration::ZERO);
    let mut arriving: Vec<_> = models.iter().copied().cycle().take(outstanding).collect();
    let mut model_of = std::collections::HashMap::new();
    for round in 0..2 * DECISIONS {
        let requests: Vec<_> = arriving
            .drain(..)
            .map(|model| Request {
                caller: random.random_range(0..1000),
                ..Request::new(model, random.random_range(1..32))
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
