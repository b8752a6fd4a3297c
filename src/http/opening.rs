//! Before any load: is each server there, does it speak the protocol, and what exactly is sent?

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::connection::{Connection, Sender, Template, connect};
use super::{Endpoint, Plan, reflection};
use crate::sys;

const RETRY_DELAY: Duration = Duration::from_millis(20);
/// A short timeout is meant for requests, and must not fail the load before it begins.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

/// A server, and the requests that its connections go round.
pub type Route = (Endpoint, Vec<Template>);

enum Refusal {
    /// A server that is starting may be over it soon.
    ForNow(String),
    ForGood(String),
}

async fn knock(plan: &Plan, endpoint: &Endpoint) -> Result<Sender, Refusal> {
    let Connection { sender, driver, pings } = connect(plan, endpoint).await.map_err(|error| {
        let remedy = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            _ if error.kind() != ErrorKind::InvalidData => {
                return Refusal::ForNow(format!(
                    "{}; check the port, and that the server is running",
                    sys::describe(&error)
                ));
            }
            Some(rustls::Error::InvalidCertificate(_)) => {
                "name its authority in SSL_CERT_FILE, or add --insecure"
            }
            Some(rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)) | None => {
                "check the URL and --http2"
            }
            Some(_) => "if the server has no TLS, use http://",
        };
        Refusal::ForGood(format!("TLS failed ({error}); {remedy}"))
    })?;
    spawn_local(driver);
    if let Some(mut pings) = pings
        && pings.ping(h2::Ping::opaque()).await.is_err()
    {
        return Err(Refusal::ForGood(format!(
            "the server does not speak {} there; check the URL",
            plan.protocol()
        )));
    }
    Ok(sender)
}

/// `waiting` is told why, for as long as a server that was launched cannot be reached.
pub async fn open(plan: &Plan, waiting: impl Fn(String)) -> Result<Vec<Route>> {
    let (mut routes, patience) = (Vec::new(), plan.timeout.max(LEAST_PATIENCE));
    let silence = || format!("no answer in {}; check the URL", humantime::format_duration(patience));
    for endpoints in plan.servers() {
        let server = endpoints[0];
        let explain = |why: String| format!("cannot load {}: {why}", server.shown);
        let mut sender = loop {
            match timeout(patience, knock(plan, server))
                .await
                .unwrap_or_else(|_| Err(Refusal::ForNow(silence())))
            {
                Ok(sender) => break sender,
                Err(Refusal::ForNow(why)) if plan.await_server => waiting(explain(why)),
                Err(Refusal::ForNow(why) | Refusal::ForGood(why)) => return Err(anyhow!(explain(why))),
            }
            sleep(RETRY_DELAY).await;
        };
        let requests = match &plan.grpc {
            None => endpoints.iter().map(|endpoint| (endpoint.path.clone(), plan.body.clone())).collect(),
            Some(call) => {
                let message = match &call.message {
                    Some(message) => message.clone(),
                    None => {
                        let described =
                            timeout(patience, reflection::describe(plan, server, &mut sender, call));
                        call.encode(&described.await.map_err(|_| anyhow!(explain(silence())))??)?
                    }
                };
                // A proxy may keep the services under a path.
                vec![(format!("{}/{call}", server.path.path().trim_end_matches('/')).parse()?, message)]
            }
        };
        let templates = requests.into_iter().map(|(path, body)| Template::new(plan, server, path, body));
        let templates = templates.collect::<Result<_, _>>();
        routes.push((
            server.clone(),
            templates.map_err(|error| anyhow!(explain(format!("{error}; check the Host header"))))?,
        ));
    }
    Ok(routes)
}
