//! The socket between a test and one child: a line of JSON per message.

use std::any::type_name;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// An event, or the reason why the child failed.
type Message<T> = Result<T, String>;

#[derive(Debug)]
pub(crate) struct Channel {
    input: Mutex<BufReader<UnixStream>>,
    output: Mutex<UnixStream>,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream, timeout: Option<Duration>) -> Self {
        socket.set_read_timeout(timeout).unwrap();
        socket.set_write_timeout(timeout).unwrap();
        Self {
            output: socket.try_clone().unwrap().into(),
            input: BufReader::new(socket).into(),
        }
    }

    pub(crate) fn send(&self, message: Message<impl Serialize>) {
        let line = serde_json::to_string(&message).unwrap() + "\n";
        // A peer that is gone shows at the next receive, along with its last words.
        let _ = self.output.lock().unwrap().write_all(line.as_bytes());
    }

    pub(crate) fn recv<T: DeserializeOwned>(&self) -> Message<T> {
        let mut line = String::new();
        let wanted = type_name::<T>();
        let read = self.input.lock().unwrap().read_line(&mut line);
        match read {
            Ok(1..) => serde_json::from_str(&line)
                .unwrap_or_else(|_| Err(format!("sent {} instead of a {wanted}", line.trim()))),
            Err(e) if e.kind() == ErrorKind::WouldBlock => Err(format!("sent no {wanted} in time")),
            _ => Err(format!("ended instead of sending a {wanted}")),
        }
    }

    /// Reads until the socket closes, and returns the first failure.
    pub(crate) fn last_words(&self) -> Option<String> {
        let mut input = self.input.lock().ok()?;
        let lines = (&mut *input).lines().map_while(Result::ok);
        let failure = |line: String| {
            serde_json::from_str::<Message<IgnoredAny>>(&line)
                .ok()?
                .err()
        };
        lines.filter_map(failure).reduce(|first, _| first)
    }
}
