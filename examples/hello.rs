//! A tokio server that hashes for each request: a target to try `--load` on.
//!
//!     cargo build --release --example hello
//!     stalltop --load http://127.0.0.1:8080/ -- target/release/examples/hello 8080

use std::collections::HashMap;
use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::Full;
use hyper::Response;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

#[inline(never)]
fn checksum(seed: usize) -> usize {
    let mut words = HashMap::<String, usize>::new();
    (0..3000).for_each(|step| *words.entry((seed * step % 977).to_string()).or_default() += step);
    words.len()
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let port = std::env::args().nth(1).unwrap_or("8080".into());
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    println!("listening on port {port}");
    loop {
        let (stream, peer) = listener.accept().await?;
        let answer = move |_| async move {
            Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(
                checksum(peer.port().into()).to_string(),
            ))))
        };
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)));
    }
}
