// A library opened at run time, so that building and importing need no CUDA installation.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tenferro {

class SharedLibrary {
 public:
  // The library is never closed: XLA may call a handler while the process exits.
  SharedLibrary(const char* name, const char* remedy)
      : name_(name), handle_(dlopen(name, RTLD_NOW | RTLD_LOCAL)), remedy_(remedy) {
    if (handle_ == nullptr) {
      throw std::runtime_error("cannot load " + name_ + " (" + dlerror() + "). " + remedy_);
    }
  }

  // Converts to a pointer to any function.
  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (address == nullptr) {
      throw std::runtime_error(name_ + " is too old: it has no " + symbol + ". " + remedy_);
    }
    return {address};
  }

 private:
  std::string name_;
  void* handle_;
  std::string remedy_;
};

}  // namespace tenferro
