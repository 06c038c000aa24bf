use crate::{base::metrics::Series, gateway::Gateway};

/// The gateway's own series, then the servers'.
pub async fn scrape(gateway: &Gateway) -> String {
    let series = gateway.metrics.series();
    add_state(&series, gateway);
    add_pools(&series, gateway);
    super::tenants::add_tenants(&series, gateway);
    series.to_text() + &gateway.server_pages.read(gateway).await
}

pub fn flag(is_set: bool) -> f64 {
    u8::from(is_set).into()
}

fn add_pools(series: &Series, gateway: &Gateway) {
    let by_pool = |name, help| series.gauge(name, help, &["pool"]);
    let gpus = by_pool("pool_gpus", "GPUs of the pool's servers that take work.");
    let in_use =
        by_pool("pool_gpus_in_use", "GPUs used through this gateway over the last second.");
    let demanded = by_pool("pool_gpus_demanded", "GPUs that this gateway could put to use.");
    let from_zero =
        by_pool("pool_scales_from_zero", "Whether having no server is normal for the pool.");
    let failing = by_pool("discovery_failing", "Whether the pool's last lookup failed.");
    for pool in crate::admin::status::pools(gateway) {
        let name = &[pool.name.as_str()];
        gpus(name, pool.gpus.into());
        in_use(name, pool.gpus_in_use);
        demanded(name, pool.gpus_demanded);
        from_zero(name, flag(pool.scale_from_zero));
        failing(name, flag(gateway.discoveries.failure(&pool.name).is_some()));
    }
    let servers =
        series.gauge("model_servers", "Servers of the model that are up.", &["model", "version"]);
    for (name, model) in &gateway.catalog.load().models {
        model.lost.iter().for_each(|(version, _)| servers(&[name, version.as_str()], 0.0));
        for ready in &model.ready {
            let up = ready.holders.iter().filter(|holder| holder.backend.is_up());
            servers(&[name, ready.version.as_str()], up.count() as f64);
        }
    }
    if let Some(replicas) = &gateway.replicas {
        series.gauge("replicas", "Replicas, as last known.", &[])(&[], replicas.count() as f64);
        series.gauge("valkey_up", "Whether Valkey answers.", &[])(&[], flag(replicas.is_up()));
    }
}

fn add_state(series: &Series, gateway: &Gateway) {
    let gauge = |name, help, labels: &[&str]| series.gauge(name, help, labels);
    gauge("memory_used_bytes", "Bytes charged to the memory budget.", &[])(
        &[],
        gateway.budget.used() as f64,
    );
    gauge("memory_limit_bytes", "The memory budget.", &[])(
        &[],
        gateway.config.load().limits.memory as f64,
    );
    gauge("throttled_requests", "Requests whose reading waits for memory.", &[])(
        &[],
        gateway.budget.waiting() as f64,
    );

    let catalog = gateway.catalog.load_full();
    let up = gauge("backend_up", "Whether the server takes work.", &["pool", "backend"]);
    for backend in &catalog.backends {
        up(&[&backend.config.load().pool.name, &backend.name], flag(backend.is_up()));
    }
    let lane = ["pool", "backend", "model", "version"];
    let conflict =
        gauge("signature_conflicts", "1 for a server that is left out for a model.", &lane);
    for ((model, version), backend) in &catalog.conflicts {
        conflict(&[&backend.config.load().pool.name, &backend.name, model, version.as_str()], 1.0);
    }

    let waiting =
        gauge("queue_length", "Requests that wait in the gateway.", &["model", "version"]);
    let in_flight =
        gauge("backend_in_flight", "Attempts that a server has not answered yet.", &lane);
    let window = gauge("backend_window_rows", "Rows that a server may have in flight.", &lane);
    let speed = gauge("backend_rows_per_second", "A server's learned speed at full load.", &lane);
    let ejected =
        gauge("backend_ejected", "Whether a server is taken out for hanging or failing.", &lane);
    for model in catalog.models.values().flat_map(|model| &model.ready) {
        let (length, lanes) =
            (gateway.dispatcher.waiting(model.id), gateway.dispatcher.lanes(model.id));
        waiting(&[&model.name, model.version.as_str()], length as f64);
        for status in lanes {
            let Some(holder) = model
                .holders
                .iter()
                .find(|holder| holder.backend.id == status.server && !holder.backend.is_standby())
            else {
                continue;
            };
            let labels =
                [&holder.pool.name, &holder.backend.name, &model.name, model.version.as_str()];
            in_flight(&labels, status.in_flight.into());
            window(&labels, status.window_rows);
            ejected(&labels, flag(status.ejected));
            status.rows_per_second.inspect(|&rate| speed(&labels, rate));
        }
    }
}
