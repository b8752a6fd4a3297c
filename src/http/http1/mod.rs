//! The client's side of HTTP/1.1, for requests whose bytes are known in advance.
//!
//! hyper's client builds two header maps and wakes a second task for each request, which costs a
//! fifth of the throughput. This uses only hyper's parser.

mod reader;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::header::{CONNECTION, TRANSFER_ENCODING};
use hyper::{Method, Request};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

use self::reader::Reader;
use super::connection::{Answer, Fault, Status};

/// The buffer starts small, since there may be thousands, and grows while reads fill it.
const BUFFER_BYTES: (usize, usize) = (2 << 10, 256 << 10);

pub trait Stream: AsyncRead + AsyncWrite {}
impl<T: AsyncRead + AsyncWrite> Stream for T {}

/// A request as it is sent.
#[derive(Clone)]
pub struct Encoded {
    bytes: Bytes,
    is_head: bool,
    closes: bool,
}

impl Encoded {
    pub fn new(head: &Request<()>, body: &[u8]) -> Self {
        let mut bytes = format!("{} {} HTTP/1.1\r\n", head.method(), head.uri()).into_bytes();
        for (name, value) in head.headers() {
            // Small servers often know only the usual capitals.
            for word in name.as_str().as_bytes().split_inclusive(|&byte| byte == b'-') {
                bytes.push(word[0].to_ascii_uppercase());
                bytes.extend(&word[1..]);
            }
            bytes.extend([b": ", value.as_bytes(), b"\r\n"].concat());
        }
        bytes.extend(b"\r\n");
        let says = |name, word| {
            head.headers().get_all(name).iter().any(|value| reader::lists(value.as_bytes(), word))
        };
        match says(TRANSFER_ENCODING, "chunked") {
            false => bytes.extend(body),
            true if body.is_empty() => bytes.extend(b"0\r\n\r\n"),
            true => {
                bytes.extend([format!("{:x}\r\n", body.len()).as_bytes(), body, b"\r\n0\r\n\r\n"].concat())
            }
        }
        Self {
            bytes: bytes.into(),
            is_head: head.method() == Method::HEAD,
            closes: says(CONNECTION, "close"),
        }
    }
}

pub struct Client {
    stream: Pin<Box<dyn Stream>>,
    buffer: Vec<u8>,
    /// It can carry no further request.
    is_spent: bool,
    /// Tells of the connection's end by being dropped.
    _alive: oneshot::Sender<()>,
}

impl Client {
    /// The future ends when the client is dropped.
    pub fn new(stream: impl Stream + 'static) -> (Self, impl Future<Output = ()>) {
        let (_alive, end) = oneshot::channel();
        let client =
            Self { stream: Box::pin(stream), buffer: vec![0; BUFFER_BYTES.0], is_spent: false, _alive };
        (client, async { _ = end.await })
    }

    fn poll_read(&mut self, context: &mut Context, from: usize) -> Poll<io::Result<usize>> {
        let mut free = ReadBuf::new(&mut self.buffer[from..]);
        ready!(self.stream.as_mut().poll_read(context, &mut free))?;
        Poll::Ready(Ok(free.filled().len()))
    }

    fn poll_send(&mut self, context: &mut Context, unsent: &mut &[u8]) -> Poll<io::Result<()>> {
        while !unsent.is_empty() {
            *unsent = &unsent[ready!(self.stream.as_mut().poll_write(context, unsent))?..];
        }
        self.stream.as_mut().poll_flush(context)
    }

    /// A server that had closed before a request arrived answers it with a reset, and then a write fails.
    fn was_never_read(&mut self) -> bool {
        let probe = self.stream.as_mut().poll_write(&mut Context::from_waker(Waker::noop()), &[]);
        matches!(probe, Poll::Ready(Err(error)) if error.kind() == ErrorKind::BrokenPipe)
    }

    pub async fn exchange(&mut self, request: &Encoded) -> Result<Answer, Fault> {
        // Unless the server has closed or spoken unasked, this makes no system call.
        if self.is_spent || self.poll_read(&mut Context::from_waker(Waker::noop()), 0).is_ready() {
            return Err(Fault::Declined);
        }
        let (mut reader, mut unsent, mut sending) = (Reader::new(request.is_head), &request.bytes[..], None);
        let (mut held, mut is_first) = (0, true);
        while !reader.is_done() {
            // A server may answer before it has read everything, and need us to listen.
            let read = poll_fn(|context| {
                if sending.is_none()
                    && let Poll::Ready(result) = self.poll_send(context, &mut unsent)
                {
                    sending = Some(result);
                }
                self.poll_read(context, held)
            });
            let length = match read.await {
                Ok(0) if is_first && self.was_never_read() => return Err(Fault::Declined),
                Ok(length) => length,
                // TLS without its closing alert.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => 0,
                Err(_) => return Err(Fault::Closed),
            };
            if length == 0 {
                reader.close()?;
            }
            let filled = held + length;
            let used = reader.feed(&self.buffer[..filled])?;
            self.buffer.copy_within(used..filled, 0);
            (held, is_first) = (filled - used, false);
            if held == BUFFER_BYTES.1 {
                return Err(Fault::NotHttp);
            } else if filled == self.buffer.len() {
                self.buffer.resize((filled * 2).min(BUFFER_BYTES.1), 0);
            }
        }
        self.is_spent = reader.closes || request.closes || held > 0 || !matches!(sending, Some(Ok(())));
        Ok(Answer { status: Status::Http(reader.status), bytes: reader.body_bytes })
    }
}
