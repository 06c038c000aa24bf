//! A file with a server on each line.

use std::{path::Path, time::Duration};

use super::{Lookup, with_usual_ports};
use crate::base::{
    config::{HostPort, Origin},
    tasks::blocking,
};

const POLL: Duration = Duration::from_millis(250);

/// A change counts once two readings agree, so never in mid-write.
pub async fn follow(path: &Path, on_lookup: impl Fn(Lookup)) {
    let mut before = None;
    loop {
        let own = path.to_owned();
        let text = blocking(move || tidegate_protos::text::read(&own))
            .await
            .map_err(|error| error.to_string());
        if before.as_ref().is_none_or(|before| *before == text) {
            on_lookup(text.clone().and_then(|text| parse(&text)));
        }
        before = Some(text);
        tokio::time::sleep(POLL).await;
    }
}

pub fn parse(text: &str) -> Lookup {
    let mut servers = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let origin = Origin(format!("line {number}"));
        let words = line.split('#').next().unwrap_or_default().split_whitespace();
        let addresses: Result<Vec<_>, _> =
            words.map(|word| HostPort::parse(word, &origin)).collect();
        let addresses = addresses.map_err(|error| error.to_string())?;
        let Some(grpc) = addresses.first() else { continue };
        if addresses.len() > 3 {
            return Err(format!(
                "line {number} has more than a gRPC, an HTTP and a metrics address"
            ));
        }
        let mut server = with_usual_ports(grpc.clone());
        server[..addresses.len()].clone_from_slice(&addresses);
        servers.push(server);
    }
    Ok(servers)
}

#[cfg(test)]
mod tests {
    #[test]
    fn lines_are_servers_and_a_mistake_spoils_the_file() {
        let servers = super::parse(
            "# T4s\n\n a.example.org:8001 # old\nb.example.org:9001\tb.example.org:80\n",
        )
        .unwrap();
        let ports: Vec<_> =
            servers.iter().map(|server| server.each_ref().map(|address| address.port())).collect();
        assert_eq!(ports, [[8001, 8000, 8002], [9001, 80, 9002]]);
        assert_eq!(super::parse("# none\n"), Ok(Vec::new()));
        assert_eq!(super::parse(""), Ok(Vec::new()));
        assert!(super::parse("a:1\nb\n").unwrap_err().contains("line 2"));
    }
}
