//! Calls that the servers answer themselves: reads from one, changes on all.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tidegate_protos::{Code, Status};

use crate::{client::Client, upstream::Backend};

/// What a change is about.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// Loading or unloading this one.
    Model(&'a str),
    /// Trace or log settings, of one model or, if empty, of the server.
    Settings(&'a str),
}

/// Servers that have the model if any does; the rest would only say that they lack it.
fn servers_for(client: &Client, model: &str) -> Vec<Arc<Backend>> {
    let view = client.view();
    let holds =
        |backend: &&Arc<Backend>| backend.inventory().ready.keys().any(|(name, _)| name == model);
    let holders: Vec<_> = view.backends().filter(holds).cloned().collect();
    if holders.is_empty() { view.backends().cloned().collect() } else { holders }
}

fn has_settings(backend: &Backend) -> bool {
    let inventory = backend.inventory();
    inventory.has_extension("trace") || inventory.has_extension("logging")
}

/// Sends a call to one server or, if it `changes` something, to all.
pub async fn forward<T, F>(
    client: &Client,
    subject: Subject<'_>,
    changes: bool,
    send: impl Fn(Arc<Backend>) -> F,
) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    check_access(client, subject, changes)?;
    match subject {
        Subject::Settings(model) if !changes => read_settings(client, model, send).await,
        _ => change(client, subject, send).await,
    }
}

/// The answer of the first server that gives one.
async fn read_settings<T, F>(
    client: &Client,
    model: &str,
    ask: impl Fn(Arc<Backend>) -> F,
) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    let timeout = client.gateway.config.load().health.timeout;
    for backend in servers_for(client, model)
        .into_iter()
        .filter(|backend| backend.is_up() && has_settings(backend))
    {
        match tokio::time::timeout(timeout, ask(backend)).await {
            Ok(Err(status)) if status.code == Code::UNAVAILABLE => {}
            Ok(answer) => return answer,
            Err(_) => {}
        }
    }
    Err(Status::unavailable("no server that has trace and log settings is up"))
}

/// Makes a change on every server. It is not atomic, so a failure says what happened on each.
async fn change<T, F>(
    client: &Client,
    subject: Subject<'_>,
    apply: impl Fn(Arc<Backend>) -> F,
) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    let config = client.gateway.config.load_full();
    let servers = match subject {
        Subject::Model(_) => servers_for(client, ""),
        Subject::Settings(model) => {
            servers_for(client, model).into_iter().filter(|backend| has_settings(backend)).collect()
        }
    };
    let results = join_all(servers.iter().map(|backend| async {
        // A load may take minutes, so only the server's loss ends the wait.
        let result = tokio::select! {
            biased;
            () = lost(backend) => Err(Status::unavailable("the server is down")),
            result = apply(backend.clone()) => result,
        };
        if matches!(subject, Subject::Model(_)) {
            let _ = tokio::time::timeout(2 * config.health.timeout, backend.survey()).await;
        }
        result
    }));
    summarise(servers.iter().map(|backend| backend.name.as_str()), results.await)
}

async fn lost(backend: &Backend) {
    while backend.is_up() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn check_access(client: &Client, subject: Subject, changes: bool) -> Result<(), Status> {
    let (rules, tenant) = (client.tenant.rules.load(), &client.tenant.name);
    let (is_allowed, what, key) = match subject {
        Subject::Model(_) => (rules.control.models, "explicit model load / unload", "models"),
        Subject::Settings(_) => {
            (rules.control.settings, "changing trace or log settings", "settings")
        }
    };
    let denied = |message: String| Err(Status::new(Code::PERMISSION_DENIED, message));
    match subject {
        _ if changes && !is_allowed && client.tenant.has_others() => denied(format!(
            "{what} is not allowed to tenant '{tenant}'; the gateway's operator can give it `control = {{ {key} = true }}`"
        )),
        _ if changes && !is_allowed => Err(Status::unavailable(format!(
            "{what} is not allowed through this gateway; its operator can set `{key} = true` under [control]"
        ))),
        Subject::Model(model) if !rules.allows_model(model) => {
            denied(format!("model '{model}' is not among those of tenant '{tenant}'"))
        }
        // Models that it cannot reach get the same answer, whether or not they exist.
        Subject::Settings(model)
            if !model.is_empty()
                && client.tenant.has_others()
                && client.view().versions_of(model).next().is_none() =>
        {
            Err(Status::invalid(format!("Request for unknown model : {model}")))
        }
        _ => Ok(()),
    }
}

/// Where all servers agree, the client gets their own answer.
fn summarise<'a, T>(
    names: impl Iterator<Item = &'a str>,
    results: Vec<Result<T, Status>>,
) -> Result<T, Status> {
    let errors: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    let Some(&first) = errors
        .first()
        .filter(|&first| errors.len() < results.len() || errors.iter().any(|error| error != first))
    else {
        return results
            .into_iter()
            .next()
            .unwrap_or_else(|| Err(Status::unavailable("no server takes this change")));
    };
    let each = names.zip(&results).map(|(name, result)| {
        format!("{name}: {}", result.as_ref().map_or_else(|e| &*e.message, |_| "done"))
    });
    let each = each.collect::<Vec<_>>().join("; ");
    Err(Status::new(
        first.code,
        format!("failed on {} of {} servers: {each}", errors.len(), results.len()),
    ))
}
