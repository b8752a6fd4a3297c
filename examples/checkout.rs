//! A server that fetches a basket from a backend and prices it: what `checkout.toml` measures.
//!
//!     checkout PORT BACKEND_PORT search|scan
//!
//! It needs only the standard library, so that `rustc` alone builds it in a moment.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

const PRODUCTS: u64 = 200_000;

struct Product {
    id: u64,
    cents: u64,
}

type Lookup = fn(&[Product], u64) -> Option<u64>;

#[inline(never)]
fn price_by_search(catalogue: &[Product], id: u64) -> Option<u64> {
    catalogue.binary_search_by_key(&id, |product| product.id).ok().map(|at| catalogue[at].cents)
}

#[inline(never)]
fn price_by_scan(catalogue: &[Product], id: u64) -> Option<u64> {
    catalogue.iter().find(|product| product.id == id).map(|product| product.cents)
}

/// Reads one request or answer, and returns its body.
fn receive(stream: &mut BufReader<TcpStream>) -> io::Result<String> {
    let (mut line, mut length) = (String::new(), 0);
    while line != "\r\n" {
        line.clear();
        if stream.read_line(&mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(number) = line.to_ascii_lowercase().strip_prefix("content-length:") {
            length = number.trim().parse().map_err(io::Error::other)?;
        }
    }
    io::read_to_string(stream.take(length))
}

fn serve(client: TcpStream, backend_port: u16, catalogue: &[Product], price: Lookup) -> io::Result<()> {
    let mut backend = BufReader::new(TcpStream::connect(("127.0.0.1", backend_port))?);
    let mut client = BufReader::new(client);
    loop {
        receive(&mut client)?;
        backend.get_mut().write_all(b"GET /basket HTTP/1.1\r\nhost: baskets\r\n\r\n")?;
        let basket = receive(&mut backend)?;
        let ids = basket.split(|c: char| !c.is_ascii_digit()).filter_map(|id| id.parse().ok());
        let total = format!(r#"{{"cents":{}}}"#, ids.filter_map(|id| price(catalogue, id)).sum::<u64>());
        let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{total}", total.len());
        client.get_mut().write_all(answer.as_bytes())?;
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (port, backend_port, price): (u16, u16, Lookup) = match &arguments[..] {
        [port, backend, lookup] if lookup == "search" => (port.parse()?, backend.parse()?, price_by_search),
        [port, backend, lookup] if lookup == "scan" => (port.parse()?, backend.parse()?, price_by_scan),
        _ => return Err("usage: checkout PORT BACKEND_PORT search|scan".into()),
    };
    let catalogue: Arc<[Product]> = (0..PRODUCTS).map(|id| Product { id, cents: 99 + id % 900 }).collect();
    for client in TcpListener::bind(("127.0.0.1", port))?.incoming() {
        let (client, catalogue) = (client?, catalogue.clone());
        std::thread::Builder::new()
            .name("connection".into())
            .spawn(move || serve(client, backend_port, &catalogue, price))?;
    }
    Ok(())
}
