//! Writes a made-up request as a server would log it.

use std::io::{self, Write};

use super::traffic::Request;
use crate::log::timestamp;

const HOST: &str = "shop.example.com";

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// The default of nginx and Apache
    Combined,
    /// Caddy's JSON
    Caddy,
    /// AWS Application Load Balancer
    Alb,
}

impl Format {
    pub fn write(self, request: &Request, out: &mut dyn Write) -> io::Result<()> {
        let Request { start, duration, client, agent, method, target, status, bytes } = request;
        let time = |millis: u64| timestamp(millis * 1_000_000);
        let (end, seconds) = (start + duration, *duration as f64 / 1e3);
        match self {
            Self::Combined => writeln!(
                out,
                r#"{client} - - [{}] "{method} {target} HTTP/1.1" {status} {bytes} "-" "{agent}""#,
                time(end).strftime("%d/%b/%Y:%T +0000")
            ),
            Self::Caddy => writeln!(
                out,
                r#"{{"level":"info","ts":{}.{:03},"logger":"http.log.access","msg":"handled request","request":{{"remote_ip":"{client}","remote_port":"41342","client_ip":"{client}","proto":"HTTP/2.0","method":"{method}","host":"{HOST}","uri":"{target}","headers":{{"User-Agent":["{agent}"],"Accept":["*/*"]}}}},"bytes_read":0,"user_id":"","duration":{seconds:.3},"size":{bytes},"status":{status},"resp_headers":{{"Server":["Caddy"]}}}}"#,
                end / 1_000,
                end % 1_000
            ),
            Self::Alb => writeln!(
                out,
                r#"h2 {:.6} app/shop/50dc6c495c0c9188 {client}:41342 10.0.1.7:80 0.000 {seconds:.3} 0.000 {status} {status} 120 {bytes} "{method} https://{HOST}:443{target} HTTP/2.0" "{agent}" TLS_AES_128_GCM_SHA256 TLSv1.3 arn:aws:elasticloadbalancing:us-east-2:123456789012:targetgroup/shop/73e2d6bc24d8a067 "Root=1-58337327-72bd00b0343d75b906739c42" "{HOST}" "-" 0 {:.6} "forward" "-" "-" "10.0.1.7:80" "{status}" "-" "-""#,
                time(end),
                time(*start)
            ),
        }
    }
}
