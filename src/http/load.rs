//! Closed-loop HTTP/1.1 load: each connection sends its next request when the last is answered.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{HOST, HeaderValue, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Endpoint;
use crate::model::{Nanos, Requests};
use crate::sys::clock;

const RECONNECT_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct LoadPlan {
    /// Connections are dealt out to these in turn.
    pub endpoints: Vec<Endpoint>,
    pub connections: usize,
    pub timeout: Duration,
    /// The server is still starting, so a refused connection is no error until one succeeds.
    pub await_server: bool,
}

#[derive(Default)]
struct Shared {
    results: Mutex<Requests>,
    connected: AtomicBool,
}

impl Shared {
    fn results(&self) -> MutexGuard<'_, Requests> {
        self.results.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail(&self, kind: &str) {
        *self.results().errors.entry(kind.into()).or_default() += 1;
    }
}

/// Runs on a thread of its own until dropped.
pub struct Load {
    shared: Arc<Shared>,
    tid: i32,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Load {
    pub fn start(plan: LoadPlan) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (shared, plan) = (Arc::<Shared>::default(), Arc::new(plan));
        for index in 0..plan.connections.max(plan.endpoints.len()) {
            runtime.spawn(drive(plan.clone(), index % plan.endpoints.len(), shared.clone()));
        }
        let ((stop, stopped), (announce, announced)) = (oneshot::channel(), mpsc::channel());
        let thread = std::thread::Builder::new().name("load".into()).spawn(move || {
            let _ = announce.send(rustix::thread::gettid().as_raw_pid());
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self { shared, tid: announced.recv().map_err(io::Error::other)?, running: Some((stop, thread)) })
    }

    /// The results since the last call.
    pub fn take(&self) -> Requests {
        std::mem::take(&mut self.shared.results())
    }

    pub fn has_connected(&self) -> bool {
        self.shared.connected.load(Ordering::Relaxed)
    }

    pub fn cpu_time(&self) -> Nanos {
        clock::cpu_of_thread(self.tid).unwrap_or_default().into()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn drive(plan: Arc<LoadPlan>, endpoint: usize, shared: Arc<Shared>) {
    let endpoint = &plan.endpoints[endpoint];
    loop {
        let Ok(Some(mut sender)) = timeout(plan.timeout, connect(endpoint)).await else {
            if !plan.await_server || shared.connected.load(Ordering::Relaxed) {
                shared.fail("connect");
            }
            sleep(RECONNECT_DELAY).await;
            continue;
        };
        shared.connected.store(true, Ordering::Relaxed);
        // A server may close a connection between requests; that is no error.
        while sender.ready().await.is_ok() {
            let sent = Instant::now();
            match timeout(plan.timeout, exchange(&mut sender, endpoint)).await {
                Ok(Ok(status)) => {
                    shared.results().latency.record(sent.elapsed().into());
                    if status.is_client_error() || status.is_server_error() {
                        shared.fail(&format!("status {}", status.as_u16()));
                    }
                }
                Ok(Err(error)) => {
                    shared.fail(if error.is_parse() { "not HTTP" } else { "connection closed" });
                    sleep(RECONNECT_DELAY).await;
                    break;
                }
                Err(_) => {
                    // Leaving it out would make a hung server look fast.
                    shared.results().latency.record(sent.elapsed().into());
                    shared.fail("timeout");
                    break;
                }
            }
        }
    }
}

async fn connect(endpoint: &Endpoint) -> Option<SendRequest<Empty<Bytes>>> {
    let stream = TcpStream::connect(&endpoint.addresses[..]).await.ok()?;
    stream.set_nodelay(true).ok()?;
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.ok()?;
    tokio::spawn(connection);
    Some(sender)
}

async fn exchange(sender: &mut SendRequest<Empty<Bytes>>, endpoint: &Endpoint) -> hyper::Result<StatusCode> {
    let mut request = Request::new(Empty::new());
    *request.uri_mut() = endpoint.path.clone();
    request.headers_mut().insert(HOST, endpoint.host.clone());
    request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("stalltop"));
    let mut response = sender.send_request(request).await?;
    while response.frame().await.transpose()?.is_some() {}
    Ok(response.status())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Loads a server that gives `replies` on its first connection and then falls silent, until
    /// `done` holds.
    fn load(replies: &'static [&str], timeout: Duration, done: impl Fn(&Requests) -> bool) -> Requests {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoints =
            vec![Endpoint::resolve(&format!("http://{}/", listener.local_addr().unwrap())).unwrap()];
        let load = Load::start(LoadPlan { endpoints, connections: 1, timeout, await_server: false }).unwrap();
        let (mut stream, _) = listener.accept().unwrap();
        let mut lines = BufReader::new(stream.try_clone().unwrap()).lines();
        for status in replies {
            assert_eq!(lines.next().unwrap().unwrap(), "GET / HTTP/1.1");
            lines.find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 {status}\r\ncontent-length: 2\r\n\r\nok").unwrap();
        }
        let mut total = Requests::default();
        while !done(&total) {
            total.merge(&load.take());
            std::thread::yield_now();
        }
        total
    }

    #[test]
    fn one_connection_carries_every_request_and_bad_statuses_are_errors() {
        let total =
            load(&["200 OK", "200 OK", "503 No"], Duration::from_secs(600), |total| total.error_count() > 0);
        assert_eq!((total.latency.count(), total.errors), (3, [("status 503".into(), 1)].into()));
    }

    #[test]
    fn a_timeout_stays_in_the_tail() {
        let total =
            load(&[], Duration::from_millis(50), |total| total.errors.contains_key(&"timeout".into()));
        assert!(total.latency.percentile(100.0).unwrap() >= Nanos::millis(50));
    }
}
