//! What a private network costs, beside the same client on the Pod's. The server is across a virtual link, so no
//! wire hides the relay's work.

use std::io::{Read, Write};
use std::net::TcpListener;

use isoexec_integration::network::{OUTSIDE, TestNetwork};
use isoexec_integration::{Session, json};

use crate::Bench;
use crate::client::Result;
use crate::report::in_turns;

const DOWNLOAD_MIB: usize = 1024;

/// Answers each request with that much. Its thread lasts as long as the benchmark.
fn serve() -> Result<()> {
    let (listener, piece) = (TcpListener::bind((OUTSIDE, 80))?, vec![b'x'; 1 << 20]);
    let answer = move |mut client: std::net::TcpStream| {
        let _request = client.read(&mut [0; 1024])?;
        client.write_all(
            format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", DOWNLOAD_MIB << 20).as_bytes(),
        )?;
        (0..DOWNLOAD_MIB).try_for_each(|_| client.write_all(&piece))
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(answer(client))));
    Ok(())
}

fn download(session: &Session) -> Result<f64> {
    let curl = json!({"argv": ["curl", "-sSo", "/dev/null", "-w", "%{time_total}", OUTSIDE]});
    Ok(session.run_with(curl).success().trim().parse::<f64>()? * 1000.0)
}

pub fn traffic(bench: &mut Bench) -> Result<()> {
    let network = TestNetwork::enter(true);
    network.outside(serve)?;
    let target = bench.target(&["--spares", "0"])?;
    let gateway = target.own()?;
    let [private, shared] =
        ["private", "shared"].map(|mode| gateway.session_with(json!({"network": {"mode": mode}})));
    let (private, shared) = in_turns(7, || download(&private), || download(&shared))?;
    bench
        .report
        .timed("`curl` of 1 GiB on a private network", &private)
        .against("shared", shared)
        .at_most(2.0);
    Ok(())
}
