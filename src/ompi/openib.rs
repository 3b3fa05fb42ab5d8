//! The parameters of the openib BTL, as ferrule's settings. docs/openib.md has the table.

use super::site::Site;
use crate::base::error::{Result, Status};
use crate::base::settings::{Key, Kind, Settings, Value, nearest, parse_bytes};

pub const PREFIX: &str = "btl_openib_";

#[derive(Clone, Copy)]
enum Reading {
    AsItIs,
    /// openib took larger numbers, or clamped them. A negative one asks for the default.
    Clamped,
    /// The same, and 0 asks for the default too.
    ClampedUnlessZero,
    /// A switch or -1, which matters only when it is off, and then means this.
    WhenOff(&'static str),
    Timeout,
    DeviceType,
    Flags,
}

use Reading::*;

/// Where two lead to one setting, the first wins.
const HONOURED: &[(&str, Key, Reading)] = &[
    ("if_include", Key::IfInclude, AsItIs),
    ("if_exclude", Key::IfExclude, AsItIs),
    ("ipaddr_include", Key::IpaddrInclude, AsItIs),
    ("ipaddr_exclude", Key::IpaddrExclude, AsItIs),
    ("device_type", Key::Protocols, DeviceType),
    ("allow_ib", Key::Protocols, WhenOff("roce,iwarp")),
    ("max_btls", Key::MaxPorts, Clamped),
    ("gid_index", Key::GidIndex, AsItIs),
    ("pkey", Key::Pkey, AsItIs),
    ("ib_pkey_val", Key::Pkey, AsItIs),
    ("ib_service_level", Key::ServiceLevel, Clamped),
    ("mtu", Key::Mtu, AsItIs),
    ("ib_mtu", Key::Mtu, AsItIs),
    ("ib_timeout", Key::IbTimeout, Timeout),
    ("ib_retry_count", Key::IbRetryCount, Clamped),
    ("ib_qp_ous_rd_atom", Key::MaxReads, Clamped),
    ("ib_max_rdma_dst_ops", Key::MaxReads, Clamped),
    ("receive_queues", Key::ReceiveQueues, AsItIs),
    ("eager_limit", Key::RdmaEagerLimit, Clamped),
    ("max_send_size", Key::RdmaMaxSendSize, Clamped),
    ("flags", Key::ZeroCopy, Flags),
    ("max_hw_msg_size", Key::MaxHwMsgSize, ClampedUnlessZero),
    ("put_limit", Key::MaxHwMsgSize, ClampedUnlessZero),
    ("get_limit", Key::MaxHwMsgSize, ClampedUnlessZero),
    ("use_eager_rdma", Key::MaxEagerRdma, WhenOff("0")),
    ("max_eager_rdma", Key::MaxEagerRdma, Clamped),
    ("eager_rdma_threshold", Key::EagerRdmaThreshold, Clamped),
    ("max_inline_data", Key::MaxInlineData, Clamped),
    ("ib_max_inline_data", Key::MaxInlineData, Clamped),
    ("use_message_coalescing", Key::Coalesce, AsItIs),
    ("connect_rdmacm_resolve_timeout", Key::ConnectTimeoutMs, ClampedUnlessZero),
    ("want_cuda_gdr", Key::Dmabuf, AsItIs),
    ("cuda_rdma_limit", Key::DmabufMax, Clamped),
    ("verbose", Key::Verbose, Clamped),
];

/// The reason, and the names.
const IGNORED: &[(&str, &str)] = &[
    (
        "ferrule probes its routes, and picks the connection method itself",
        "cpc_include cpc_exclude rroce_enable allow_different_subnets ignore_locality psn ib_psn \
         connect_rdmacm_priority connect_rdmacm_port connect_rdmacm_retry_count \
         connect_rdmacm_reject_causes_connect_error connect_udcm_priority connect_udcm_recv_count \
         connect_udcm_timeout connect_udcm_max_retry",
    ),
    (
        "ferrule has no such warning",
        "warn_default_gid_prefix warn_no_device_params_found warn_no_hca_params_found warn_nonexistent_if memory_registration_verbose",
    ),
    (
        "ferrule asks each adapter for its limits",
        "device_param_files hca_param_files put_alignment get_alignment atomic_flags",
    ),
    ("credits keep a receiver from running out of buffers", "ib_rnr_retry ib_min_rnr_timer"),
    (
        "a long message is fetched in one piece",
        "rndv_eager_limit rdma_pipeline_send_length rdma_pipeline_frag_size min_rdma_pipeline_size",
    ),
    ("ferrule ranks above TCP, and weighs rails by their speed", "exclusivity latency bandwidth"),
    (
        "ferrule sizes its pools and queues within memory_budget",
        "free_list_num free_list_inc free_list_max enable_srq_resize cq_size ib_cq_size eager_rdma_num buffer_alignment",
    ),
    (
        "ferrule has one way to poll",
        "poll_cq_batch hp_cq_poll_per_progress cq_poll_ratio eager_rdma_poll_ratio use_async_event_thread",
    ),
    (
        "ferrule has its own registration cache, and copies what it cannot pin",
        "rcache reg_mru_len mpool_hints abort_not_enough_reg_mem allow_max_memory_registration",
    ),
    ("fork always works", "want_fork_support have_fork_support"),
    (
        "LMC paths and path records are not supported, and failover needs no setting",
        "btls_per_lid max_lmc enable_apm_over_lmc enable_apm_over_ports ib_path_record_service_level",
    ),
    ("device buffers take the same protocols as others", "cuda_eager_limit cuda_async_send cuda_async_recv"),
];

/// Why a parameter has no effect, if it has none. The name is without the prefix.
pub fn why_ignored(name: &str) -> Option<String> {
    let ignored = || IGNORED.iter().flat_map(|(why, names)| names.split_whitespace().map(move |name| (name, *why)));
    let honoured = || HONOURED.iter().map(|&(name, ..)| name);
    if honoured().any(|known| known == name) {
        return None;
    }
    let unknown = || match nearest(name, honoured().chain(ignored().map(|(name, _)| name))) {
        Some(near) => format!("openib has no such parameter; did you mean {PREFIX}{near}?"),
        None => "openib has no such parameter".into(),
    };
    Some(ignored().find(|&(known, _)| known == name).map_or_else(unknown, |(_, why)| why.into()))
}

pub fn setting_for(name: &str) -> Option<Key> {
    HONOURED.iter().find(|&&(known, ..)| known == name).map(|&(_, key, _)| key)
}

fn is_negative(text: &str) -> bool {
    text.parse::<i64>().is_ok_and(|number| number < 0)
}

impl Reading {
    /// The text for ferrule's setting, or nothing if the default is meant. The error says what is allowed.
    fn translate(self, key: Key, typed: &str) -> std::result::Result<Option<String>, &'static str> {
        let text = &typed.trim_matches(['"', '\'', ' ']).to_ascii_lowercase()[..];
        let clamped =
            |least, most| parse_bytes(text).map_or(typed.into(), |number| number.clamp(least, most).to_string());
        Ok(match (self, key.setting().kind) {
            _ if text.is_empty() => None,
            (Clamped | ClampedUnlessZero | WhenOff(_), _) if is_negative(text) => None,
            (ClampedUnlessZero, _) if text == "0" => None,
            (Clamped | ClampedUnlessZero, Kind::Number { least, most } | Kind::Bytes { least, most }) => {
                Some(clamped(least, most))
            }
            (WhenOff(meaning), _) => {
                (Kind::Switch.parse(text).ok_or("on or off")? == Value::Number(0)).then(|| meaning.into())
            }
            // For an adapter, 0 is a time without end.
            (Timeout, _) => Some(if text == "0" { "31".into() } else { clamped(1, 31) }),
            (DeviceType, _) => match text {
                "all" => None,
                // To verbs, a RoCE adapter's transport is InfiniBand.
                "infiniband" | "ib" => Some("infiniband,roce".into()),
                "iwarp" | "iw" => Some("iwarp".into()),
                _ => return Err("one of infiniband, ib, iwarp, iw, all"),
            },
            (Flags, _) => {
                const PUT_AND_GET: u64 = 6;
                let names: Vec<_> = text.split(',').map(str::trim).collect();
                let by_name = names.contains(&"send").then(|| names.contains(&"put") || names.contains(&"get"));
                let has_rdma = parse_bytes(text).map(|bits| bits & PUT_AND_GET != 0).or(by_name);
                (!has_rdma.ok_or("a number, or a list such as send,put,get")?).then(|| "off".into())
            }
            _ => Some(typed.into()),
        })
    }
}

/// Fills what is still unchosen. Returns a warning for each number that had to be changed.
pub fn fill(settings: &mut Settings, site: &Site) -> Result<Vec<String>> {
    // The two filters exclude each other, so either of ferrule's wins over both of openib's.
    let filters = [Key::IfInclude, Key::IfExclude];
    let (has_filter, mut warnings) = (filters.iter().any(|&key| settings.is_chosen(key)), Vec::new());
    for &(name, key, reading) in HONOURED.iter().filter(|(_, key, _)| !(has_filter && filters.contains(key))) {
        let name = format!("{PREFIX}{name}");
        let Some(typed) = site.0.get(&name).filter(|_| !settings.is_chosen(key)).map(|found| found.value.trim()) else {
            continue;
        };
        let refuse = |allowed| Status::Setting.because(format!("{name} is {typed:?}, but must be {allowed}"));
        let Some(text) = reading.translate(key, typed).map_err(refuse)? else { continue };
        settings.set(key, &name, &text)?;
        let was_changed = parse_bytes(&typed.to_ascii_lowercase()).is_some_and(|number| number.to_string() != text);
        if was_changed && matches!(reading, Clamped | ClampedUnlessZero | Timeout) {
            warnings.push(format!("{name} is {typed}, which is out of range; using {text}"));
        }
    }
    Ok(warnings)
}

#[cfg(test)]
mod tests {
    use super::super::site::Parameter;
    use super::*;
    use crate::base::settings::KEYS;

    /// What is chosen in the end, and the warnings.
    fn meaning(own: &str, openib: &str) -> Result<String> {
        let pairs = openib.split(' ').map(|pair| pair.split_once('=').unwrap());
        let site =
            pairs.map(|(name, value)| (format!("{PREFIX}{name}"), Parameter { value: value.into(), file: None }));
        let mut settings = Settings::parse(own)?;
        let warnings = fill(&mut settings, &Site(site.collect()))?;
        let chosen = KEYS.into_iter().filter(|&key| settings.is_chosen(key));
        let chosen = chosen.map(|key| format!("{}={}", key.setting().name, settings.value(key)));
        Ok(chosen.chain(warnings).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn parameters_keep_their_meaning() {
        for (openib, ours) in [
            ("if_include=mlx5_0:1 ib_mtu=4", r#"if_include="mlx5_0:1" mtu="4""#),
            ("eager_limit=32K max_send_size=65536", "rdma_eager_limit=32768 rdma_max_send_size=65536"),
            ("max_btls=-1 use_eager_rdma=-1 allow_ib=true device_type=all flags=311 put_limit=0 if_exclude=", ""),
            ("use_eager_rdma=false max_eager_rdma=32", "max_eager_rdma=0"),
            ("allow_ib=0 flags=305", r#"protocols="roce,iwarp" zero_copy=0"#),
            ("device_type=IB flags=send,get", r#"protocols="infiniband,roce""#),
            (
                "ib_service_level=99",
                "service_level=15 btl_openib_ib_service_level is 99, which is out of range; using 15",
            ),
            ("ib_timeout=0", r#"ib_timeout="31" btl_openib_ib_timeout is 0, which is out of range; using 31"#),
            ("warn_default_gid_prefix=0 cpc_include=rdmacm", ""),
        ] {
            assert_eq!(meaning("", openib).unwrap(), ours, "{openib}");
        }
        assert_eq!(meaning("if_include=a", "if_exclude=b").unwrap(), r#"if_include="a""#);
        assert_eq!(meaning("pkey=1", "pkey=2").unwrap(), "pkey=1");
    }

    #[test]
    fn bad_values_are_named_as_they_were_typed() {
        for name in ["eager_limit", "allow_ib", "device_type", "flags", "pkey"] {
            let error = meaning("", &format!("{name}=Lots")).unwrap_err().to_string();
            assert!(error.starts_with(&format!("btl_openib_{name} is \"Lots\", but must be ")), "{error}");
        }
    }

    #[test]
    fn the_ignored_are_explained_and_the_honoured_documented() {
        assert_eq!(["mtu", "want_fork_support"].map(why_ignored), [None, Some("fork always works".into())]);
        assert!(why_ignored("recieve_queues").unwrap().ends_with("did you mean btl_openib_receive_queues?"));
        for &(name, key, _) in HONOURED {
            let names = [name, key.setting().name].map(|name| format!("`{name}`"));
            let has_both = |line: &str| names.iter().all(|name| line.contains(name));
            assert!(include_str!("../../docs/openib.md").lines().any(has_both), "{name}");
        }
    }
}
