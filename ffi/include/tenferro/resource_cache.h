// A bounded cache of things that are slow to make, such as loaded kernels and library plans.
#pragma once

#include <cstddef>
#include <iterator>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace tenferro {

struct CacheLimits {
  const char* name;
  size_t max_entries;
  size_t max_bytes;
};

struct CacheStats {
  CacheLimits limits;
  size_t entries = 0;
  size_t bytes = 0;
  size_t hits = 0;
  size_t misses = 0;
  size_t evictions = 0;
  size_t retained = 0;  // evicted or cleared, but still in use
};

// Evicting only gives up the cache's own reference, so a resource lives until its last user lets
// go, and can be found again until then. Resources are made and destroyed outside the lock.
class ResourceCache {
 public:
  struct Resource {
    std::shared_ptr<void> object;
    size_t bytes;
  };

  explicit ResourceCache(CacheLimits limits) : stats_{limits} {}

  // Threads that miss together each call `make`, and all get the first one's resource.
  template <class Make>
  std::shared_ptr<void> FindOrMake(std::string_view key, Make&& make) {
    Entries evicted;
    std::unique_lock lock(mutex_);
    std::shared_ptr<void> found = Touch(key);
    ++(found ? stats_.hits : stats_.misses);
    if (!found) {
      lock.unlock();
      Entries made{{std::string(key), make()}};
      lock.lock();
      found = Touch(key);
      if (!found) {
        found = made.front().second.object;
        Admit(std::move(made.front()));
      }
      evicted = std::move(made);
    }
    while (recent_.size() > stats_.limits.max_entries || stats_.bytes > stats_.limits.max_bytes) {
      EvictOldest(evicted);
      ++stats_.evictions;
    }
    if (!evicted.empty()) ForgetDestroyed();
    return found;
  }

  void Clear() {
    Entries evicted;
    const std::lock_guard lock(mutex_);
    ForgetDestroyed();
    while (!recent_.empty()) EvictOldest(evicted);
  }

  CacheStats Stats() {
    const std::lock_guard lock(mutex_);
    ForgetDestroyed();
    stats_.entries = recent_.size();
    stats_.retained = retained_.size();
    return stats_;
  }

 private:
  using Entry = std::pair<std::string, Resource>;
  using Entries = std::list<Entry>;

  struct Retained {
    std::weak_ptr<void> object;
    size_t bytes;
  };

  // Makes `key` the most recent entry, if its resource exists.
  std::shared_ptr<void> Touch(std::string_view key) {
    if (const auto found = by_key_.find(key); found != by_key_.end()) {
      recent_.splice(recent_.begin(), recent_, found->second);
      return recent_.front().second.object;
    }
    const auto found = retained_.find(key);
    if (found == retained_.end()) return nullptr;
    const std::shared_ptr<void> object = found->second.object.lock();
    if (object) Admit({found->first, {object, found->second.bytes}});
    retained_.erase(found);
    return object;
  }

  void Admit(Entry entry) {
    stats_.bytes += entry.second.bytes;
    recent_.push_front(std::move(entry));
    by_key_.emplace(recent_.front().first, recent_.begin());
  }

  void EvictOldest(Entries& evicted) {
    const auto& [key, resource] = recent_.back();
    retained_.emplace(key, Retained{resource.object, resource.bytes});
    by_key_.erase(key);
    stats_.bytes -= resource.bytes;
    evicted.splice(evicted.end(), recent_, std::prev(recent_.end()));
  }

  void ForgetDestroyed() {
    for (auto entry = retained_.begin(); entry != retained_.end();) {
      entry = entry->second.object.expired() ? retained_.erase(entry) : std::next(entry);
    }
  }

  std::mutex mutex_;
  CacheStats stats_;
  Entries recent_;  // most recent first
  std::map<std::string_view, Entries::iterator> by_key_;
  std::map<std::string, Retained, std::less<>> retained_;
};

}  // namespace tenferro
