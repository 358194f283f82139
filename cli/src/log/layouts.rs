//! What each server writes in the columns of its text format, by the names that the mapping knows.

/// The columns that a line starts with, and the formats that go on from there.
pub struct Family {
    pub shared: &'static [&'static str],
    /// The first whose columns a line has is its format.
    pub formats: &'static [&'static [(&'static str, Shape)]],
}

/// What a column looks like. Formats of one family are told apart by this alone.
#[derive(Clone, Copy)]
pub enum Shape {
    Any,
    Quoted,
    Number,
    /// Such as `[shop-80]`.
    Bracketed,
    /// Such as `12ms`.
    Millis,
    /// In quotes, and ending with an address. What comes before that is the client's own text.
    Addresses,
}

use Shape::{Addresses, Any, Bracketed, Millis, Number, Quoted};

pub const COMBINED: Family = Family {
    shared: &[
        "remote_addr",
        "ident",
        "remote_user",
        "time_local",
        "request",
        "status",
        "body_bytes_sent",
        "http_referer",
        "http_user_agent",
    ],
    formats: &[
        // ingress-nginx
        &[("request_length", Number), ("request_time", Number), ("proxy_upstream_name", Bracketed)],
        TRAEFIK,
        // nginx's stock `main` format
        &[("http_x_forwarded_for", Addresses)],
    ],
};

/// Unlike the others of its family, Traefik logs when a request started.
const TRAEFIK: &[(&str, Shape)] = &[
    ("request_count", Number),
    ("router_name", Any),
    ("service_url", Any),
    (TRAEFIK_DURATION, Millis),
];
pub const TRAEFIK_DURATION: &str = "duration_ms";

pub const ENVOY: Family = Family {
    shared: &["start_time", "request", "response_code"],
    formats: &[
        // Envoy's default
        &[
            ("response_flags", Any),
            ("bytes_received", Number),
            ("bytes_sent", Number),
            ("duration", Number),
            ("upstream_service_time", Any),
            ("x_forwarded_for", Quoted),
            ("user_agent", Quoted),
            ("x_request_id", Quoted),
            ("authority", Quoted),
            ("upstream_host", Quoted),
        ],
        // Istio's default
        &[
            ("response_flags", Any),
            ("response_code_details", Any),
            ("connection_termination_details", Any),
            ("upstream_transport_failure_reason", Quoted),
            ("bytes_received", Number),
            ("bytes_sent", Number),
            ("duration", Number),
            ("upstream_service_time", Any),
            ("x_forwarded_for", Quoted),
            ("user_agent", Quoted),
            ("x_request_id", Quoted),
            ("authority", Quoted),
            ("upstream_host", Quoted),
            ("upstream_cluster", Any),
            ("upstream_local_address", Any),
            ("downstream_local_address", Any),
            ("downstream_remote_address", Any),
        ],
    ],
};

pub const ALB: [&str; 23] = [
    "type",
    "time",
    "elb",
    "remote_addr",
    "target",
    "request_processing_time",
    "target_processing_time",
    "response_processing_time",
    "status",
    "target_status_code",
    "received_bytes",
    "sent_bytes",
    "request",
    "user_agent",
    "ssl_cipher",
    "ssl_protocol",
    "target_group_arn",
    "trace_id",
    "domain_name",
    "chosen_cert_arn",
    "matched_rule_priority",
    "request_creation_time",
    "actions_executed",
];
