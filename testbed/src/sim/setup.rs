//! Describes a modelled server to the scheduler, as the gateway's catalog would.

use std::time::Duration;

use tidegate_scheduler::{
    Execution, Health, LaneSpec, ModelId, Scheduler, ServerId, ServerSpec, Time,
};

use super::{Model, Server};

pub fn add_server<'a>(
    scheduler: &mut Scheduler,
    server: &Server,
    models: impl Iterator<Item = (&'a Model, &'a ModelId)>,
) -> ServerId {
    let (Server { pool, gpus, fixed_window, .. }, now) = (*server, Time(0));
    let id = scheduler.add_server(ServerSpec { pool, gpus, fixed_window });
    for (model, &model_id) in models {
        scheduler.set_lane(now, id, model_id, Some(lane(server, model)));
    }
    scheduler.handle_round_trip(now, id, Duration::from_secs_f64(server.round_trip_ms / 1e3));
    scheduler.handle_health(now, id, Health::Up);
    id
}

fn lane(server: &Server, model: &Model) -> LaneSpec {
    let batched = |ms: f64| Execution::Batched {
        rows: model.max_batch,
        delay: Duration::from_secs_f64(ms / 1e3),
    };
    let (execution, instances) = match server.has_config {
        true => (model.delay_ms.map_or(Execution::Serial, batched), server.gpus),
        false => (Execution::Opaque, 1),
    };
    LaneSpec {
        max_batch: model.max_batch,
        instances,
        execution,
        queue_limit: None,
        most_rows: None,
        sequences: None,
    }
}
