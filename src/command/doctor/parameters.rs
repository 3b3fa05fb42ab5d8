//! The settings in force here: which are wrong, which are ignored, and which hold ferrule back.

use super::Findings;
use super::files::editing;
use crate::base::error::Result;
use crate::base::settings::{KEYS, Key, Settings, Value, misspelt_variables, variable};
use crate::command::opened::settings_of;
use crate::command::output::quoted_text;
use crate::device::options::Options;
use crate::link::rdma::Config;
use crate::ompi::openib::{self, setting_for, why_ignored};
use crate::ompi::site::{Site, VARIABLE_PREFIX, admits};

const TOPIC: &str = "settings";

/// The command that takes a parameter or a variable away.
fn removal(site: &Site, name: &str) -> String {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match site.0.get(name).map(|parameter| &parameter.file) {
        None => format!("unset {}", quoted_text(name)),
        Some(None) => format!("unset {}", quoted_text(&format!("{VARIABLE_PREFIX}{name}"))),
        Some(Some(file)) => {
            let is_own_line = |line: &str| {
                line.trim_start().strip_prefix(name).is_some_and(|rest| rest.trim_start().starts_with('='))
            };
            let editor = match is_plain && std::fs::read_to_string(file).is_ok_and(|text| text.lines().any(is_own_line))
            {
                true => format!("sed -i '/^[[:space:]]*{name}[[:space:]]*=/s/^/# /'"),
                false => "${EDITOR:-vi}".into(),
            };
            editing(&editor, file)
        }
    }
}

/// What a chosen value costs, if it costs anything.
fn drawback(settings: &Settings, key: Key) -> Option<&'static str> {
    let number = if let Value::Number(number) = settings.value(key) { number } else { u64::MAX };
    let text = settings.text(key).to_ascii_lowercase();
    Some(match key {
        Key::Rdma if number == 0 => "other hosts are reached by TCP",
        Key::ZeroCopy if number == 0 => "every byte between hosts is copied twice",
        Key::MaxEagerRdma if number == 0 => "small messages take the slower way through receive queues",
        Key::MaxInlineData if number < 32 => "the adapter fetches even the smallest message",
        Key::Coalesce if number == 0 => "small messages that wait go one by one",
        Key::MaxPorts | Key::MaxRails if number == 1 => "large transfers are not striped",
        Key::MaxReads if number < 4 => "gets wait for one another",
        Key::RdmaEagerLimit if number < 4096 => "even short messages need a handshake",
        Key::RdmaMaxSendSize | Key::MaxSendSize if number < 8192 => "long messages go in small fragments",
        Key::MaxHwMsgSize if number < 1 << 20 => "puts and gets go in small pieces",
        Key::IbRetryCount if number == 7 => "some adapters then never report a dead link",
        Key::IbRetryCount if number < 3 => "a few lost packets break a connection",
        Key::IbTimeout if text.parse::<u8>().is_ok_and(|code| code > 18) => {
            "a dead rail is noticed only after 15 s or more"
        }
        Key::Mtu if Options::read(settings).ok()?.largest_mtu < 5 => "packets may be smaller than the ports allow",
        Key::GidIndex if text.parse::<u8>().is_ok() => "every host must have its RoCE v2 address at that index",
        Key::ReceiveQueues if !text.contains(['s', 'x']) => "pinned memory grows with every peer",
        Key::ReceiveQueues if text.contains(':') => "each connection takes a queue pair for every queue",
        Key::Protocols if !text.contains("all") && !text.contains("inf") && !text.contains("ib") => {
            "InfiniBand ports are left out"
        }
        Key::RegistrationCache if settings.choice(key) == "off" => "a buffer is pinned anew for each transfer",
        _ => return None,
    })
}

fn read(site: &Site) -> Result<(Settings, Vec<String>)> {
    let (settings, warnings) = settings_of(site)?;
    Options::read(&settings).and(Config::read(&settings)).map(|_| (settings, warnings))
}

/// Gives the settings, or the defaults if one is wrong.
pub fn examine(found: &mut Findings, site: &Site) -> Settings {
    let before = found.findings.len();
    // Each of these texts begins with the name at fault, or has it in quotes.
    let mend = |text: &str| {
        let mut words = text.split([' ', '"']);
        let name =
            words.find(|&word| site.0.contains_key(word) || (word.starts_with("FERRULE_") && variable(word).is_some()));
        name.map_or("ferrule settings".into(), |name| removal(site, name))
    };
    let (settings, warnings) =
        read(site).inspect_err(|error| found.problem(TOPIC, error, mend(&error.to_string()))).unwrap_or_default();
    warnings.into_iter().chain(misspelt_variables()).for_each(|text| found.warning(TOPIC, &text, mend(&text)));
    for (key, name) in KEYS.into_iter().filter_map(|key| Some((key, settings.spelling(key)?))) {
        let text = format!("{name} sets {} to {}", key.setting().name, settings.value(key));
        match drawback(&settings, key) {
            Some(cost) => {
                found.warning(TOPIC, format!("{text}, which holds ferrule back: {cost}"), removal(site, name))
            }
            None => found.ok(TOPIC, text),
        }
    }
    for (name, _) in site.with_prefix(openib::PREFIX) {
        let winner = setting_for(name)
            .and_then(|key| settings.spelling(key))
            .filter(|&by| by != format!("{}{name}", openib::PREFIX));
        if let Some(why) = why_ignored(name).or(winner.map(|by| format!("{by} wins"))) {
            found.note(TOPIC, format!("{}{name} is ignored: {why}", openib::PREFIX));
        }
    }
    if let Some(list) = site.0.get("btl").map(|parameter| &parameter.value).filter(|list| !admits(list, "ferrule")) {
        let text = format!("btl is {list}, which leaves ferrule out of jobs that `ferrule run` does not start");
        found.warning(TOPIC, text, removal(site, "btl"));
    }
    if found.findings.len() == before {
        found.ok(TOPIC, "all are at their defaults");
    }
    settings
}
