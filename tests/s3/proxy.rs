//! A proxy in front of the S3 server, which makes it go away or answer 503 in the middle of a transfer.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::rig::wait_until;

/// The outage begins once this much has passed, which only the content of files makes up.
const BYTES_BEFORE_OUTAGE: usize = 12 << 20;
const BUSY: &str = "HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    /// Every connection is closed with no answer.
    Gone,
    /// Open connections are closed, and each new request is answered with 503.
    Busy,
}

#[derive(Default)]
struct State {
    outage: Option<Outage>,
    carried: usize,
    /// How many connections have been turned away.
    refused: usize,
}

#[derive(Clone)]
pub struct Proxy {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn start(outage: Outage) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { outage: Some(outage), ..State::default() }));
        let proxy = Self { url: format!("http://{}", listener.local_addr().unwrap()), state };
        let own = proxy.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|peer| own.serve(peer)));
        proxy
    }

    /// Waits until the outage has begun, and a client has tried again several times.
    #[track_caller]
    pub fn wait_for_retries(&self) {
        wait_until("several retries", || self.state.lock().unwrap().refused >= 6);
    }

    pub fn end_outage(&self) {
        self.state.lock().unwrap().outage = None;
    }

    /// Returns how many bytes have passed in both directions.
    pub fn carried(&self) -> usize {
        self.state.lock().unwrap().carried
    }

    /// Counts bytes, and returns the outage if one has begun.
    fn carry(&self, bytes: usize) -> Option<Outage> {
        let mut state = self.state.lock().unwrap();
        state.carried += bytes;
        state.outage.filter(|_| state.carried > BYTES_BEFORE_OUTAGE)
    }

    fn serve(&self, mut peer: TcpStream) {
        if let Some(outage) = self.carry(0) {
            self.state.lock().unwrap().refused += 1;
            if outage == Outage::Busy {
                thread::spawn(move || {
                    let _ = peer.read(&mut [0; 4096]).and_then(|_| peer.write_all(BUSY.as_bytes()));
                    std::io::copy(&mut peer, &mut std::io::sink())
                });
            }
            return;
        }
        let server =
            TcpStream::connect(&std::env::var("AWS_ENDPOINT_URL").unwrap()["http://".len()..])
                .unwrap();
        for (from, to) in [(&peer, &server), (&server, &peer)] {
            let (proxy, mut from, mut to) =
                (self.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
            to.set_nodelay(true).unwrap();
            thread::spawn(move || {
                let mut buffer = vec![0; 64 << 10];
                while let Ok(count @ 1..) = from.read(&mut buffer) {
                    if proxy.carry(count).is_some() || to.write_all(&buffer[..count]).is_err() {
                        break;
                    }
                }
                let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
            });
        }
    }
}
