//! The ready endpoints of a Service.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures_util::StreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{
    Api, Client, ResourceExt,
    runtime::watcher::{self, Event},
};

use super::{Lookup, Server, with_usual_ports};
use crate::base::config::Service;

/// Servers come and go within seconds, so a longer back-off would cost more than it spares.
const RETRY: Duration = Duration::from_secs(1);

pub async fn follow(service: &Service, on_lookup: impl Fn(Lookup)) {
    loop {
        let failure = match Client::try_default().await {
            Ok(client) => watch(client, service, &on_lookup).await,
            Err(error) => error.to_string(),
        };
        on_lookup(Err(failure));
        tokio::time::sleep(RETRY).await;
    }
}

/// Returns why it stopped. The library takes up a watch that merely timed out.
async fn watch(client: Client, service: &Service, on_lookup: impl Fn(Lookup)) -> String {
    let namespace = service.namespace.as_deref().unwrap_or(client.default_namespace()).to_owned();
    let selection = watcher::Config::default()
        .labels(&format!("kubernetes.io/service-name={}", service.service));
    let mut events =
        watcher::watcher(Api::<EndpointSlice>::namespaced(client, &namespace), selection).boxed();
    let mut slices = BTreeMap::new();
    while let Some(event) = events.next().await {
        let is_whole = !matches!(event, Ok(Event::Init | Event::InitApply(_)));
        match event {
            Ok(Event::Init) => slices.clear(),
            Ok(Event::InitApply(slice) | Event::Apply(slice)) => {
                drop(slices.insert(slice.name_any(), slice))
            }
            Ok(Event::Delete(slice)) => drop(slices.remove(&slice.name_any())),
            Ok(Event::InitDone) => {}
            Err(error) => {
                return format!(
                    "{error} ({})",
                    anyhow::Chain::new(&error).last().unwrap_or(&error)
                );
            }
        }
        if is_whole {
            on_lookup(servers(&slices.values().collect::<Vec<_>>()));
        }
    }
    "the watch has ended".into()
}

fn servers(slices: &[&EndpointSlice]) -> Lookup {
    let has_v4 = slices.iter().any(|slice| slice.address_type == "IPv4");
    let mut found = BTreeMap::new();
    for slice in slices.iter().filter(|slice| (slice.address_type == "IPv4") == has_v4) {
        let ports = slice.ports.as_deref().unwrap_or_default();
        let port = |name: &str| {
            let named = ports.iter().find(|port| {
                port.name.as_deref() == Some(name) || name == "grpc" && ports.len() == 1
            });
            u16::try_from(named?.port?).ok()
        };
        for endpoint in &slice.endpoints {
            let state = endpoint.conditions.clone().unwrap_or_default();
            let is_usable = state.ready != Some(false) && state.terminating != Some(true);
            let address =
                endpoint.addresses.first().and_then(|address| address.parse::<IpAddr>().ok());
            let Some(address) = address.filter(|_| is_usable) else { continue };
            let grpc = SocketAddr::new(address, port("grpc").ok_or("it has no port named `grpc`")?);
            let mut server: Server = with_usual_ports(grpc.into());
            for (own, name) in server[1..].iter_mut().zip(["http", "metrics"]) {
                port(name)
                    .into_iter()
                    .for_each(|port| *own = SocketAddr::new(address, port).into());
            }
            found.insert(grpc, server);
        }
    }
    Ok(found.into_values().collect())
}
