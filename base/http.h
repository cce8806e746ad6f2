#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/time.h"

namespace lockstep::http {

struct Request {
  std::string method;
  std::string path;
  std::map<std::string, std::string> query;
  std::string token;  // The token comes from "Authorization: Bearer".
};

struct Response {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
};

// Serves small requests from threads of its own. A client has two seconds to send one, and both the threads
// and the waiting connections are limited, so no client can take what the rest of the process needs.
class Server {
 public:
  explicit Server(std::function<Response(const Request&)> handler);
  ~Server();

  // Port 0 takes any free one. Returns the port, or nothing if it is taken.
  std::optional<int> bind(const std::string& address, int port);
  void start();

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

// Sends the request to each "host:port" in parallel. An answer is empty if none came within `timeout`.
std::vector<std::optional<Response>> ask_all(const std::vector<std::string>& addresses,
                                             const Request& request, Seconds timeout);

}  // namespace lockstep::http
