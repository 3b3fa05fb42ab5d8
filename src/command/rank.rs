//! `ferrule rank`: one process of a check or a bench.

use super::opened::{Opened, settings_of};
use super::orders::{Card, Greeting, Line, Order, Reply, TICKET, Ticket};
use super::{Exit, bench, check, doctor, failure};
use crate::base::error::Result;
use crate::base::settings::{Key, variable};
use crate::link::address::Address;
use crate::ompi::site::{Files, Site, VARIABLE_PREFIX};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

const CALLING_TIME: Duration = Duration::from_secs(20);

/// Tries all of the command's addresses at once, as some may lead nowhere from here.
fn call(ticket: &Ticket) -> Result<Line> {
    let own = Address::generate()?;
    let is_here = ticket.place == (own.place.boot, own.place.network_namespace);
    let addresses = if is_here { vec![Ipv4Addr::LOCALHOST.into()] } else { ticket.addresses.clone() };
    let (sender, streams) = std::sync::mpsc::channel();
    for (address, sender) in addresses.iter().map(|&ip| (ip, ticket.port).into()).zip(std::iter::repeat(sender)) {
        std::thread::spawn(move || {
            TcpStream::connect_timeout(&address, CALLING_TIME).map(|stream| sender.send(stream))
        });
    }
    let number = |of_open_mpi: &str, of_hydra: &str| {
        let text = variable(&format!("OMPI_COMM_WORLD_{of_open_mpi}")).or_else(|| variable(of_hydra));
        text.and_then(|text| text.parse().ok()).unwrap_or(0)
    };
    let greeting = Greeting {
        token: ticket.token,
        version: env!("CARGO_PKG_VERSION").into(),
        host: own.host_name.to_string(),
        rank: number("RANK", "PMI_RANK"),
        local_rank: number("LOCAL_RANK", "MPI_LOCALRANKID"),
        ranks: number("SIZE", "PMI_SIZE"),
    };
    let is_welcome = |line: &mut Line| {
        line.send(&greeting);
        line.within(CALLING_TIME, Line::receive::<Order>).is_some()
    };
    let line = streams.into_iter().map(Line::new).find_map(|mut line| is_welcome(&mut line).then_some(line));
    line.ok_or_else(|| {
        let (host, port) = (own.host_name, ticket.port);
        failure(format!("{host} cannot reach this command at TCP port {port} of {addresses:?}; check the firewall"))
    })
}

fn obey(order: Order, files: &Files, opened: &mut Option<Opened>) -> Result<Reply> {
    match (order, &opened) {
        (Order::Open { echoes }, _) => {
            // mpirun passes on the files that its own arguments name.
            let named = Files::find(|name| variable(&format!("{VARIABLE_PREFIX}{name}"))).ordinary;
            let (mut settings, _) = settings_of(&Site::read(&Files {
                ordinary: [named, files.ordinary.clone()].concat(),
                ..files.clone()
            }))?;
            if echoes {
                settings.set(Key::Threads, "threads", "on")?;
            }
            let engine = &opened.insert(Opened::new(settings)?).engine;
            let found = engine.rdma_ports();
            let mut ports: Vec<_> = found.iter().flatten().map(|port| port.name.to_string()).collect();
            ports.dedup();
            let absence = found.err().map(|error| error.to_string());
            Ok(Reply::Card(Card { address: engine.address.encode(), ports, absence }))
        }
        (Order::Check { port, peer, seconds }, Some(Opened { engine, .. })) => {
            let setup = check::Setup::new(&engine.settings, port.as_slice(), &peer, seconds)?;
            Ok(Reply::Checked(setup.try_link().map_err(|error| error.to_string())))
        }
        (Order::Try { name, ports, peer, seconds }, Some(Opened { engine, .. })) => {
            let (verdict, text) =
                check::try_assumption(name, check::Setup::new(&engine.settings, &ports, &peer, seconds)?);
            Ok(Reply::Tried(verdict, text))
        }
        (Order::Doctor { mpirun }, _) => doctor::report(mpirun.as_deref()).map(Reply::Examined),
        (Order::Bench { peer, leads, size }, Some(Opened { engine, .. })) => {
            let peer = engine.add_peer(&Address::decode(&peer)?)?;
            Ok(Reply::Benched { row: bench::measure(engine, peer, leads, size)?, path: engine.path_to(peer)? })
        }
        _ => Err(failure("an order came out of turn")),
    }
}

pub fn serve() -> Result<Exit> {
    let ticket = variable(TICKET).and_then(|text| serde_json::from_str::<Ticket>(&text).ok());
    let ticket = ticket.ok_or_else(|| failure("this is started by `ferrule check` and `ferrule bench`"))?;
    let (mut line, mut opened) = (call(&ticket)?, None);
    while let Some(order) = line.receive() {
        let echoes = matches!(order, Order::Open { echoes: true });
        let reply = obey(order, &ticket.files, &mut opened).and_then(|reply| {
            opened.iter().filter(|_| echoes).try_for_each(|opened| check::start_echoing(&opened.engine))?;
            Ok(reply)
        });
        line.send(&reply.unwrap_or_else(|error| Reply::Failed(error.to_string())));
    }
    // Its peer may be leaving too, and nothing is left that could be lost.
    opened.iter().for_each(|opened| _ = opened.engine.close());
    Ok(0)
}
